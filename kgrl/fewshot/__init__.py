"""Few-shot link prediction: support rules, and the text encoder, TCVAE and Reptile of Wang et al. 2019."""
