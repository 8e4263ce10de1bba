# Four robots with idle frames dropped, weights from a side table, paraphrases and augmentation.
# docs/how-to/curate.md explains each setting. From the project's folder, with the datasets in data/:
#   ingest describe train/configs/curated.yaml
#   ingest train train/configs/curated.yaml
mixture:
  datasets:
    - path: data/g1
      weight: 4
      sources: {top: observation.images.cam_high}
      drop_idle: {stream: state, threshold: 0.005}
      tables: {labels: train/configs/curated-weights.csv} # Made-up weights, to show the form.
      frame_weight: labels.weight
    - path: data/cr5
      weight: 1
      tolerance_s: 0.11
      align: row
      drop_idle: {stream: state, threshold: 0.002, min_idle: 3, min_moving: 5, trim_end: 0}
    - path: data/gr1
      weight: 3
      align: row
      sources:
        top: video.ego_view
        state: [state.left_arm, state.right_arm, state.left_hand, state.right_hand]
        actions: [action.left_arm, action.right_arm, action.left_hand, action.right_hand]
      where: annotation.human.validity = 'valid'
      prompts:
        pick the pear from the counter and place it in the plate:
          - put the pear on the plate
          - move the pear from the counter to the plate
    - path: data/piper
      weight: 2
      drop_idle: {stream: actions}
sample:
  fps: 10
  norm_stats: runs/curated-stats
  streams:
    top: {source: observation.images.top, size: [128, 128]}
    wrist: {source: observation.images.wrist, size: [128, 128], optional: true}
    state: {source: observation.state, pad_to: 32, normalize: zscore}
    actions: {source: action, horizon: 16, pad_to: 32, normalize: zscore}
  transforms:
    - {call: "ingest.augment:RandomCrop", args: {size: [112, 112]}}
    - ingest.augment:ColorJitter
    - {call: "ingest.augment:CameraDropout", args: {p: 0.1, streams: [wrist]}}
train:
  steps: 400
  run_dir: runs/curated
