# The runtime environment of a Ray job that trains on a cluster whose nodes have Ray but not kgrl.
# From the root of a kgrl checkout:
#
#   uv export --no-dev --no-hashes --no-emit-project -o constraints.txt
#   ray job submit --address http://HEAD:8265 --runtime-env examples/ray_job.yaml -- \
#     python -m kgrl train kgrl/data/demo -o /tmp/demo-model --address auto
#
# The job's driver runs on the head node: the data must be there or in the working directory, and the model is
# written there. The other nodes need no files.

# Uploaded to every node. It holds kgrl itself, so the nodes run the same code as the driver.
working_dir: .
excludes: [.git, .uv, .venv]

# Installed once on each node. Leave this out if their image already has kgrl's dependencies.
pip:
  - -c ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
