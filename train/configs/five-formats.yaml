# LeRobot, HDF5, MCAP, Zarr and RLDS data as one mixture, each read where it lies.
# It needs `pip install 'ingest[hdf5,mcap,rlds,zarr]'`. docs/how-to/raw-formats.md has the formats.
mixture:
  validation_fraction: 0.1
  datasets:
    - path: data/piper # LeRobot v3.0
      weight: 2
    - path: data/towels # ALOHA's episode_N.hdf5, which state neither a rate nor a task
      weight: 2
      fps: 50
      task: fold the towel
      sources: {top: observations/images/top, state: observations/qpos}
      # Look at the pictures, with `ingest check --report page.html`. If red and blue are swapped:
      # pictures: {observations/images/top: {channels: bgr}}
    - path: data/bags # ROS 2 bags, one for each episode
      weight: 2
      fps: 30
      max_age_s: 0.1
      sources:
        top: /camera/top
        state: /joint_states.position
        actions: /joint_commands.position
    - path: data/pusht.zarr # Diffusion Policy's replay buffer
      weight: 1
      fps: 10
      task: push the T onto the target
      sources: {top: img, state: state}
    - path: data/bridge # RLDS
      weight: 1
      fps: 5
      format_args: {split: train}
      sources: {top: observation/image_0, state: observation/state}
sample:
  fps: native # Some of these actions are relative, so no row may be skipped.
  streams:
    top: {source: observation.images.top, size: [96, 96]}
    state: {source: observation.state, pad_to: 32, normalize: zscore, allow_name_mismatch: true}
    actions: {source: action, horizon: 8, pad_to: 32, normalize: zscore, allow_name_mismatch: true}
train:
  steps: 400
  run_dir: runs/five-formats
