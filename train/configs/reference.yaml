# Every key at its default. Only mixture.datasets, with a path for each, is required.
mixture:
  datasets:                     # The datasets. A sample's dataset_index counts this list.
    - path: data/example        # A folder, s3://…, gs://… or hf://owner/name[@revision].
      name: null                # In errors, statistics and saved progress. Null: the folder's name.
      format: null              # package.module:Class of an EpisodeSource. Null: LeRobot's, or Lance.
      format_args: {}           # Keyword arguments for the constructor of the class in format.
      weight: null              # Share of samples. Give all datasets one, or none: by frame count.
      episodes: null            # Episode numbers to use. Null: all.
      exclude_episodes: []      # Episode numbers to leave out.
      validation_episodes: null  # Episode numbers to hold out. Null: by validation_fraction.
      grew_at: null             # For a run begun with 0.1: keeps its split, in rounds that start here.
      drop_first: 0             # Frames at each episode's start that are no sample of their own.
      drop_last: 0              # The same at each episode's end.
      frame_ranges: {}          # {episode: [[start, stop], …]} to keep. Other episodes stay whole.
      tables: {}                # {name: parquet or CSV}, joined on episode_index and any frame_index.
      where: null               # Null: the mixture's.
      frame_weight: null        # Null: the mixture's.
      drop_idle: null           # {stream, dims, threshold, min_idle, min_moving, trim_end}.
      prompts: {}               # {task: [paraphrases]}, of which a training sample gets one.
      annotations: text         # Or numbers: how a stream gets one of GR00T's annotations.
      tactile: true             # False switches off each camera with "tactile" in its key.
      rename: {}                # {stored key: the key that streams use}.
      sources: {}               # {stream: source}, in place of the stream's own source.
      delta_dims: {}            # {stream: [dimensions]}, in place of the stream's own delta_dims.
      poses: {}                 # {stream: [poses]}, in place of the stream's own poses.
      transform: null           # package.module:function, on batches of this dataset's numbers.
      inverse_transform: null   # package.module:function that undoes it, for serving.
      rescale: {}               # {stream: {scale, offset}}: value * scale + offset. Serving undoes it.
      group: null               # Datasets of one group share statistics. Null: its own.
      norm_stats: null          # A norm_stats.json, or its folder, in place of sample.norm_stats.
      tolerance_s: null         # Null: the mixture's.
      skip_timestamp_check: null  # Null: the mixture's.
      align: timestamp          # How a row finds its frame: timestamp, or row (row n is frame n).
      camera_lag: {}            # {camera's key: n}. That camera is late: row r gets its frame r + n.
      video_clock: null         # If a video's clock starts late, times count from: file, first_frame.
      episodes_overlap: false   # True if episodes share frames of a video file on purpose.
      task_from: null           # Which to believe if they disagree: task_table or episode_table.
      pixels: {}                # {stored key: one_channel or rgb8}, in place of what is declared.
      skip_unfinished_files: false  # Reads what a recorder had finished when it died.
      commit: null              # Of an hf:// dataset. Null: the data state's, or else the revision's.
      storage_options: null     # Laid over the mixture's.
  where: null                   # SQL. Only the frames for which it is true become samples.
  frame_weight: null            # SQL. How often a frame comes, within its dataset's share.
  tolerance_s: 1e-4             # For the timestamp check, and for matching a row to a frame.
  skip_timestamp_check: false   # Skips that check, but not the matching of frames. Or: warn.
  on_error: fail                # Or skip: a faulty episode is logged, counted and left out.
  max_skipped_episodes: null    # Null: 10 or 1%, whichever is more, but at most half.
  validation_fraction: 0.0      # Of each dataset's episodes, held out for validation.
  validation_seed: 0            # Chooses them. loader.seed does not.
  storage_options: {}           # For pyarrow's S3 or GCS filesystem, or the Hub's.
sample:
  fps: null                     # What a window's steps count: native (frames), or a rate in Hz.
  streams:                      # By name. Null: every feature, under its own key.
    example:                    # A stream's name, and its key in a batch.
      source: null              # A key, {key, indices}, or a list of those to join. Null: the name.
      offsets: null             # Steps of a window, such as [-2, 0]. Adds <name>_is_pad.
      horizon: null             # N is short for offsets 0..N-1.
      size: null                # [height, width] of a camera. Null: as stored.
      fit: pad_center           # Or pad_top_left, stretch, crop.
      pad_to: null              # Pads the last axis with zeros. Adds <name>_dim_mask.
      optional: false           # Zeros where a dataset lacks it. Adds <name>_mask.
      delta: null               # A stream whose current value is subtracted from every step.
      delta_dims: null          # The dimensions to subtract on. Null: all, or with poses none.
      poses: []                 # [{start, rotation, output, reference_start, reference_rotation}].
      normalize: null           # zscore, quantile or minmax.
      float_dtype: null         # float32 or float64. Null: float32, and an error if that flattens.
      allow_nonfinite: false    # True delivers NaNs and infinities, which are otherwise faults.
      allow_delta_jumps: false  # True if a jump of a full turn is real, and no angle that wraps.
      allow_name_mismatch: false  # True if a dimension's name is meant to be at another index.
      allow_unlike_units: false  # True if datasets of very unlike ranges are to share statistics.
  norm_stats: null              # A folder of <group>/norm_stats.json, or one .json file for all.
  hook: null                    # package.module:function, on each sample before padding.
  transforms: []                # Each package.module:function or {call, args}. On batches, last.
loader:
  batch_size: 32                # Per trainer.
  seed: 0                       # Of the shuffle, and of the trainer's model.
  shuffle: true                 # False: each dataset's frames as stored.
  passes: null                  # Null: endless. N: every frame N times, but none of weight 0.
  strict_batch_order: false     # True: the same batches on every run, at the slowest block's pace.
  run_length: null              # Frames taken from a GOP at once. Null: by GOP. 1: exactly uniform.
  block_size: null              # Samples per task. Null: by sample size and number of trainers.
  decode_workers: null          # Null: one per free CPU, and more as nodes join. 0: in this process.
  decoder: auto                 # Or pyav, or torchcodec. Auto: pyav, but torchcodec with cuda.
  decode_device: cpu            # Or cuda, for NVDEC through torchcodec.
  decode_gpu_share: 0.25        # Of a GPU, per worker, with cuda.
  read_threads: null            # Per worker. Null: 32 for URLs, 1 for folders.
  retry_s: 120.0                # How long a failing read is tried again.
  stall_timeout_s: 900.0        # How long one block may take before the run stops with an error.
  cache_mb: 512                 # Per worker, for rows and video indexes.
  cache_dir: null               # Each node's cache. Null: ~/.cache/ingest, if on a local disk.
  cache_dir_gb: 32.0            # The most that it holds of remote files and large files' tables.
  frame_cache_gb: null          # And of resized frames. 0: none. Null: a quarter of the free disk.
  runtime_env: null             # Ray's runtime_env, for the workers alone.
train:
  steps: 400                    # In all, counting those of earlier starts.
  workers: 1                    # Trainers, one per GPU.
  run_dir: runs/example         # A folder that all nodes see, or a URL. The same one resumes.
  model: ingest.training.policy:ChunkPolicy  # package.module:Name. See docs/how-to/train.md.
  model_args: {}                # Its keyword arguments.
  learning_rate: 1e-3           # AdamW's.
  precision: auto               # bf16, fp32, or auto: bf16 on a GPU.
  cpus_per_worker: 1.0          # Reserved for each trainer. The rest decode.
  use_gpu: null                 # Null: if the cluster has GPUs, or accelerator_type is set.
  accelerator_type: null        # Such as H100: trainers run only on nodes marked so.
  wait_for_nodes_s: 0.0         # How long an autoscaler may take to add the trainers' nodes.
  max_failures: 3               # Restarts from the last checkpoint after a trainer fails.
  checkpoint_every: 1000        # Steps. The last step is always saved.
  keep_checkpoints: 3           # The newest ones.
  validate_every: 1000          # Steps, if episodes are held out. Also at train.steps.
  validation_batches: 16        # Per trainer. Read once, and kept on its device.
  log_samples: false            # Adds each step's positions to metrics.jsonl.
