# Two nodes of 8 H100s, pre-training on a mixture. Run `ingest check` and `ingest stats` first.
mixture:
  on_error: skip
  validation_fraction: 0.02
  datasets:
    - {path: s3://my-bucket/datasets/kitchen, weight: 5, group: arm}
    - {path: s3://my-bucket/datasets/laundry, weight: 3, group: arm, drop_first: 10}
    - path: s3://my-bucket/datasets/humanoid
      weight: 2
      sources: {top: observation.images.cam_high}
sample:
  fps: 30
  norm_stats: s3://my-bucket/stats/pretrain
  streams:
    top: {source: observation.images.top, size: [224, 224]}
    wrist: {source: observation.images.wrist, size: [224, 224], optional: true}
    state: {source: observation.state, pad_to: 32, normalize: quantile}
    actions: {source: action, horizon: 50, pad_to: 32, normalize: quantile}
loader:
  batch_size: 32
  cache_dir_gb: 1000 # For remote files, on each node's NVMe.
  cache_mb: 1024
train:
  steps: 200000
  workers: 16
  cpus_per_worker: 4
  accelerator_type: H100
  wait_for_nodes_s: 1800
  max_failures: 20
  checkpoint_every: 2000
  run_dir: s3://my-bucket/runs/pretrain
