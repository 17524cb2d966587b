"""The base models, which propose candidates and give the reranker its features.

To add one, subclass `dense.DenseBaseModel` or `protocol.TrainableBaseModel` in a new file of this package, and append
the class to `registry.BASE_MODELS`. `text.py` is a short example. Its hyperparameters can be module constants: only
those that users should set need a field in `Recipe`.
"""
