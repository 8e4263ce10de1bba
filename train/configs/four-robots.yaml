# Four robots at four rates, in three format versions, as one normalised mixture on S3.
# docs/how-to/mix-datasets.md goes through it.
mixture:
  storage_options: {region: us-east-1}
  datasets:
    - path: s3://robots/g1 # v2.1, 30 fps
      weight: 4
      sources: {top: observation.images.cam_high}
    - path: s3://robots/cr5 # v2.1, 10 fps, wall-clock timestamps
      weight: 1
      tolerance_s: 0.11
      align: row
    - path: s3://robots/gr1 # v2.0, 20 fps, GR00T's modality.json
      weight: 3
      align: row
      sources:
        top: video.ego_view
        state: [state.left_arm, state.right_arm, state.left_hand, state.right_hand]
        actions: [action.left_arm, action.right_arm, action.left_hand, action.right_hand]
    - path: s3://robots/piper # v3.0, 15 fps, the only one with a wrist camera
      weight: 2
sample:
  fps: 10
  norm_stats: s3://robots/stats
  streams:
    top: {source: observation.images.top, size: [224, 224]}
    wrist: {source: observation.images.wrist, size: [224, 224], optional: true}
    state: {source: observation.state, pad_to: 32, normalize: zscore}
    actions: {source: action, horizon: 16, pad_to: 32, normalize: zscore}
train:
  steps: 400
  run_dir: s3://robots/runs/four-robots
