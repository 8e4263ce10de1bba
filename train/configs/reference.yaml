# Every key at its default. Only mixture.datasets, with a path for each, is required.
# `make docs` writes this file from the schema.

# The datasets, and which of their frames are used.
mixture:
  # The datasets. A sample's dataset_index is an index into this list.
  datasets:
    -
      # A folder, a file, or a URL: s3://…, gs://… or hf://owner/name[@revision].
      path: data/example
      # Identifies the dataset in errors, statistics and saved progress. Null uses the folder's
      # name.
      name: null
      # lerobot, hdf5, zarr, rlds, mcap, or the package.module:Class of an EpisodeSource. Null
      # recognises the format from what lies at path.
      format: null
      # The format's own options, such as the split of RLDS. A class gets them as keyword arguments.
      format_args: {}
      # The frame rate of HDF5, Zarr or RLDS data. For MCAP, the rate of the rows. Null uses the one
      # that the files state.
      fps: null
      # The instruction of the episodes whose files have none.
      task: null
      # For MCAP, how many seconds old a topic's latest message may be at a row: one number, or
      # {topic: seconds}. Null allows each topic 2.5 of its usual intervals, from 0.1 s to 2.5 s.
      # For any format, it also limits the messages of a served policy's synchronizer.
      max_age_s: null
      # Corrects cameras, as {stored key: {channels, rotate, flip}}.
      #   channels (default null): The order of the stored colours. Null uses what the file states,
      #     or else rgb. Serving always takes RGB.
      #   rotate (default 0): Rotates each picture clockwise by this many degrees. Serving repeats
      #     it.
      #   flip (default null): After rotate, swaps top and bottom (vertical), or left and right
      #     (horizontal). Serving repeats it.
      #   applied (default false): True says that the stored frames are rotated and flipped already,
      #     as ingest prepare leaves them. Then only serving does it.
      pictures: {}
      # The dataset's share of the samples, relative to the others' weights. Give every dataset a
      # weight, or give none to mix by frame count.
      weight: null
      # The episode numbers to use. Null uses all.
      episodes: null
      # The episode numbers to leave out.
      exclude_episodes: []
      # The episode numbers to hold out for validation. Null chooses them by
      # mixture.validation_fraction.
      validation_episodes: null
      # Only for a run that began with release 0.1, whose validation split it keeps. Lists the
      # episode numbers at which each round of collection starts.
      grew_at: null
      # How many frames at the start of each episode are not sampled. Windows still reach them.
      drop_first: 0
      # How many frames at the end of each episode are not sampled. Windows still reach them.
      drop_last: 0
      # The frames to keep, as {episode: [[start, stop], …]}. Other episodes are kept whole.
      frame_ranges: {}
      # Side tables, as {name: parquet or CSV file} or {name: {path, encoding, …}}. Each is joined
      # on episode_index, and on frame_index if it has that column.
      #   path (required): A parquet or CSV file. The other settings are for a CSV.
      #   encoding (default null): Python's name for it, such as cp1252 or gbk. Null: UTF-8, UTF-16
      #     or UTF-32.
      #   skip (default null): The number of lines above the header. Null: those before the first
      #     with episode_index.
      #   delimiter (default null): The character between cells. Null: a comma, semicolon, tab or
      #     bar.
      #   decimal_separator (default null): Null: either, except in a column where it may separate
      #     thousands.
      #   thousands (default null): The thousands separator. Null: a column that has one is text.
      tables: {}
      # A SQL condition: only the frames for which it is true are sampled. Null uses mixture.where.
      where: null
      # A SQL expression for how often each frame is sampled. Null uses mixture.frame_weight.
      frame_weight: null
      # Leaves out the frames in which the robot stands still. Null keeps them.
      #   stream (required): The stream, or else the stored feature, whose changes count as motion.
      #   dims (default null): The dimensions to watch. Null watches all.
      #   threshold (default 0.001): A row is still if no dimension differs from the row before by
      #     this much or more.
      #   min_idle (default 7): At least this many consecutive still rows are idle, and are dropped.
      #   min_moving (default 16): What lies between idle rows is also dropped, unless it has at
      #     least this many rows.
      #   trim_end (default 10): How many rows are dropped from the end of each range that is kept.
      drop_idle: null
      # Paraphrases, as {task: [texts]}. A training sample gets one of them as its task.
      prompts: {}
      # Whether a stream gets a GR00T annotation as its text, or as its stored number.
      annotations: text
      # False switches off every camera that has "tactile" in its key.
      tactile: true
      # Renames features, as {stored key: the key that streams use}.
      rename: {}
      # Overrides a stream's source for this dataset, as {stream: source}.
      #   key (required): The feature's key, after the dataset's rename.
      #   indices (default null): The entries of its last axis to take, in this order. Null takes
      #     all.
      sources: {}
      # Overrides a stream's delta_dims for this dataset, as {stream: [dimensions]}.
      delta_dims: {}
      # Overrides a stream's poses for this dataset, as {stream: [poses]}.
      #   start (default 0): The dimension at which the three numbers of position start.
      #   rotation (required): The rotation's stored form: quaternion_xyzw, quaternion_wxyz,
      #     rot6d_rows, rot6d_columns, axis_angle, or euler_ and three axes (xyz for fixed ones, XYZ
      #     for moving ones). The last two are in radians, unless they end in _degrees.
      #   output (default null): The form in which the rotation is delivered. Null keeps the stored
      #     form.
      #   reference_start (default null): Where the current pose starts in the delta stream. Null
      #     uses the same start, or pairs the two streams' poses in order.
      #   reference_rotation (default null): The form of the current pose's rotation. Null uses the
      #     one that the delta stream lists, or else rotation.
      poses: {}
      # A package.module:function that is applied to batches of this dataset's numbers, before
      # rescale, deltas and normalisation.
      transform: null
      # A package.module:function that undoes transform when actions are served.
      inverse_transform: null
      # Converts a stream's units, as {stream: {scale, offset}}. Serving undoes it.
      #   scale (default [1.0]): The factor: one number, or one for each dimension.
      #   offset (default [0.0]): What is added after scaling: one number, or one for each
      #     dimension.
      rescale: {}
      # Datasets with the same group share their normalisation statistics. Null gives the dataset
      # separate statistics.
      group: null
      # A norm_stats.json, or its folder, to use for this dataset in place of sample.norm_stats.
      norm_stats: null
      # Overrides mixture.tolerance_s for this dataset.
      tolerance_s: null
      # Overrides mixture.skip_timestamp_check for this dataset.
      skip_timestamp_check: null
      # How a row is paired with a video frame: by timestamp, or by row, where row n gets frame n.
      align: timestamp
      # Corrects late cameras, as {camera's key: n}. Row r then gets that camera's frame r + n.
      camera_lag: {}
      # If a video's clock does not start at 0, whether timestamps count on the file's clock or from
      # its first_frame. Null uses the one that fits, and raises if both do.
      video_clock: null
      # True allows episodes to share frames of a video file, which is otherwise a fault.
      episodes_overlap: false
      # Where a sample's task comes from, if the task table and the episode table disagree.
      task_from: null
      # Overrides the declared pixel format, as {stored key: one_channel or rgb8}.
      pixels: {}
      # True leaves out the files that a recorder had not closed when it died, and reads the rest.
      skip_unfinished_files: false
      # The commit at which to read an hf:// dataset. Null uses the saved data state's, or else the
      # one that the revision points to.
      commit: null
      # Filesystem options for this dataset, merged over mixture.storage_options.
      storage_options: null
  # A SQL condition: only the frames for which it is true are sampled.
  where: null
  # A SQL expression for how often each frame is sampled, within its dataset's share.
  frame_weight: null
  # The largest error in seconds that the timestamp check allows, and the furthest that a video
  # frame may be from its row.
  tolerance_s: 0.0001
  # True skips the timestamp check, and warn makes its faults warnings. Each row must still find its
  # video frame.
  skip_timestamp_check: false
  # Whether a faulty episode stops the run (fail), or is logged, counted and left out (skip).
  on_error: fail
  # How many episodes on_error: skip may leave out before the run stops. Null allows 10 or 1%,
  # whichever is more, but at most half.
  max_skipped_episodes: null
  # The fraction of each dataset's episodes to hold out for validation.
  validation_fraction: 0.0
  # The seed that chooses the held-out episodes. loader.seed does not affect them.
  validation_seed: 0
  # Options, such as credentials, for pyarrow's S3 or GCS filesystem or for the Hub.
  storage_options: {}

# What each sample holds.
sample:
  # What a window's steps count: each dataset's frames (native), or steps at this rate in Hz. Null
  # counts frames, but raises if a window's datasets differ in rate.
  fps: null
  # The streams by name, which is also their key in a batch. Null delivers every feature under its
  # stored key.
  streams:
    example:
      # The stored feature: a key, {key, indices}, or a list of those to concatenate along the last
      # axis. Null uses the stream's name as the key.
      #   key (required): The feature's key, after the dataset's rename.
      #   indices (default null): The entries of its last axis to take, in this order. Null takes
      #     all.
      source: null
      # The steps of a window relative to the current one, such as [-2, 0]. Adds a leading axis, and
      # <name>_is_pad to the sample.
      offsets: null
      # Short for a window of this many steps, from the current one on: the offsets 0 to horizon -
      # 1, each times stride.
      horizon: null
      # Short for a window of this many steps, up to and including the current one: the offsets 1 -
      # history to 0, each times stride.
      history: null
      # The distance between the steps of horizon or history. {horizon: 16, stride: 2} is the
      # offsets 0, 2, … 30. Null means 1.
      stride: null
      # Overrides sample.whole_windows for this stream.
      whole_windows: null
      # A camera's [height, width] in pixels. Null keeps the stored size.
      size: null
      # How a picture reaches size. pad_center and pad_top_left keep the aspect ratio and pad with
      # 0, crop keeps it and cuts, and stretch changes it.
      fit: pad_center
      # Pads the last axis with zeros to this width. Adds <name>_dim_mask to the sample.
      pad_to: null
      # True delivers zeros for a dataset that lacks the stream. Adds <name>_mask to the sample.
      optional: false
      # The name of a stream whose current value is subtracted from every step of this one.
      delta: null
      # The dimensions that delta subtracts. Null means all, or none if the stream has poses.
      delta_dims: null
      # The poses in the stream. Their rotations can be converted, and delta makes them relative to
      # the current pose.
      #   start (default 0): The dimension at which the three numbers of position start.
      #   rotation (required): The rotation's stored form: quaternion_xyzw, quaternion_wxyz,
      #     rot6d_rows, rot6d_columns, axis_angle, or euler_ and three axes (xyz for fixed ones, XYZ
      #     for moving ones). The last two are in radians, unless they end in _degrees.
      #   output (default null): The form in which the rotation is delivered. Null keeps the stored
      #     form.
      #   reference_start (default null): Where the current pose starts in the delta stream. Null
      #     uses the same start, or pairs the two streams' poses in order.
      #   reference_rotation (default null): The form of the current pose's rotation. Null uses the
      #     one that the delta stream lists, or else rotation.
      poses: []
      # How the values are normalised, with the statistics of sample.norm_stats. Null leaves them as
      # they are.
      normalize: null
      # The type of floats. Null delivers float32, but raises if that would flatten large values
      # such as a Unix time.
      float_dtype: null
      # True delivers NaNs and infinities, which are otherwise faults.
      allow_nonfinite: false
      # True allows a delta to jump by a full turn, which is otherwise taken for an angle that
      # wraps.
      allow_delta_jumps: false
      # True allows a dimension's name to be at different indices in two datasets, or in a stream
      # and its delta.
      allow_name_mismatch: false
      # True allows datasets with very different ranges of values to share statistics.
      allow_unlike_units: false
  # True samples only the frames whose windows lie wholly inside their episode, so that no step is
  # padding. Each dataset leaves out as many frames as its rate requires.
  whole_windows: false
  # The normalisation statistics: a folder of <group>/norm_stats.json, or one .json file for all
  # datasets.
  norm_stats: null
  # A package.module:function that is called on each sample, before padding.
  hook: null
  # Applied last, in order, to batches of samples. Each is a package.module:function or {call,
  # args}, or in Python any callable.
  #   call (required): The package.module:name of a class, or of a function that returns a
  #     transform.
  #   args (default {}): The keyword arguments that it is called with.
  transforms: []

# The order, the batching and the loader's resources.
loader:
  # The number of samples in each rank's batch.
  batch_size: 32
  # The seed of the shuffle, and of the built-in trainer's model.
  seed: 0
  # False delivers each dataset's frames in stored order.
  shuffle: true
  # How many times each frame is delivered in an epoch, unless its weight is 0. Null makes the
  # stream endless.
  passes: null
  # True gives the same batches on every run, and with one shards the same global batches on any
  # number of ranks. A slow block then holds up those behind it.
  strict_batch_order: false
  # Into how many fixed parts the frames are divided, so that each node reads and caches only its
  # own. Null uses one for each node at the run's first start. A resumed run keeps its number.
  shards: null
  # How many frames are drawn from one GOP at a time, so that they share its decoding. 1 is an
  # exactly uniform shuffle. Null chooses by the GOP's length.
  run_length: null
  # The number of a rank's consecutive samples that a worker makes in one task, if memory allows.
  # Null chooses by the size of a sample and the number of trainers.
  block_size: null
  # The number of Ray workers. 0 works in the calling process, without Ray. Null starts two, and
  # adds more while the trainer waits, up to one per free CPU.
  decode_workers: null
  # The memory in GB that each rank's loader may use: for its batches, its workers and their blocks.
  # Null uses 75% of what the job, the container or the machine allows, divided among the node's
  # ranks.
  memory_gb: null
  # The video decoding library. auto uses PyAV, or torchcodec with decode_device: cuda.
  decoder: auto
  # Where video is decoded. cuda uses NVDEC, through torchcodec.
  decode_device: cpu
  # The fraction of a GPU that each worker reserves, with decode_device: cuda.
  decode_gpu_share: 0.25
  # The number of threads with which each worker reads. Null uses 32 for URLs, and 1 for folders.
  read_threads: null
  # For how many seconds a failing read is retried.
  retry_s: 120.0
  # How many seconds one block may take before the run stops with an error.
  stall_timeout_s: 900.0
  # The size in MB of each worker's in-memory cache of rows and video indexes.
  cache_mb: 512
  # The folder of each node's disk cache. Null uses ~/.cache/ingest, if that is on a local disk.
  cache_dir: null
  # The disk cache's limit in GB for remote files, and for the tables of large files.
  cache_dir_gb: 32.0
  # The disk cache's limit in GB for resized frames. 0 caches none. Null uses a quarter of the free
  # disk space.
  frame_cache_gb: null
  # A Ray runtime_env that applies only to the loader's workers.
  runtime_env: null

# The settings of the built-in trainer, ingest train.
train:
  # The total number of training steps, including those before a resume.
  steps: 400
  # The number of training processes, one per GPU.
  workers: 1
  # The fewest training processes that the run goes on with while nodes are missing. They share the
  # same global batch, and more are added as nodes join. Null needs all of workers.
  min_workers: null
  # Where checkpoints and metrics go: a folder that all nodes see, or a URL. Starting again with the
  # same one resumes the run.
  run_dir: runs/example
  # The package.module:Name of the torch module to train. It is called with the result of
  # ingest.describe, and model_args.
  model: ingest.training.policy:ChunkPolicy
  # Keyword arguments for the model.
  model_args: {}
  # AdamW's learning rate.
  learning_rate: 0.001
  # The precision of the forward pass. auto uses bf16 on a GPU, and otherwise fp32.
  precision: auto
  # The CPUs that each training process reserves, and so the number of torch's threads. The loader
  # uses the rest.
  cpus_per_worker: 1.0
  # Whether to train on GPUs. Null does so if the cluster has any, or accelerator_type is set.
  use_gpu: null
  # Trains only on nodes that Ray labels with this accelerator, such as H100.
  accelerator_type: null
  # How many seconds to wait for an autoscaler to add the nodes that training needs.
  wait_for_nodes_s: 0.0
  # How many times the run restarts from its last checkpoint after a training process fails.
  max_failures: 3
  # The number of steps between checkpoints. The last step is always saved.
  checkpoint_every: 1000
  # How many of the newest checkpoints are kept.
  keep_checkpoints: 3
  # The number of steps between validations, if episodes are held out. The last step is always
  # validated.
  validate_every: 1000
  # The number of validation batches per training process. They are read once, and kept on its
  # device.
  validation_batches: 16
  # True adds the positions of each step's samples to metrics.jsonl. ingest show does not need this:
  # every run has a sample log.
  log_samples: false
