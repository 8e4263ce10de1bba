# One node of 8 H100s, fine-tuning on one dataset with openpi's shapes.
mixture:
  datasets:
    - path: s3://my-bucket/datasets/pick-place
sample:
  streams:
    top: {source: observation.images.top, size: [224, 224]}
    wrist: {source: observation.images.wrist, size: [224, 224]}
    state: {source: observation.state, pad_to: 32}
    actions: {source: action, horizon: 50, pad_to: 32}
loader:
  batch_size: 32
  cache_dir_gb: 1000 # For remote files, on each node's NVMe.
train:
  steps: 30000
  workers: 8
  cpus_per_worker: 4
  accelerator_type: H100
  wait_for_nodes_s: 900
  run_dir: s3://my-bucket/runs/pick-place
