"""Writes MCAP bags with the `mcap` libraries, in ROS 2's encoding or in protobuf.

`write_bags` makes a whole dataset whose pictures and joints state their episode and row. For other
rates and clocks, give `write_bag` the topics that `camera`, `joints`, `floats` and `text` return.
"""

import functools
import io
import json
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from mcap.reader import NonSeekingReader
from mcap.writer import CompressionType, Writer
from mcap_protobuf.writer import Writer as ProtobufWriter
from mcap_ros2.writer import Writer as Ros2Writer
from PIL import Image

from tests.support import marked_episode, marked_frames

START = 1_700_000_000_123_456_789  # Nanoseconds that float64 cannot hold.
CAMERA, STATE, ACTION = "/camera/top", "/joint_states.position", "/joint_commands.position"
JOINTS = ("shoulder", "elbow", "gripper")
STREAMS = {"top": {"source": CAMERA}, "state": {"source": STATE}, "actions": {"source": ACTION}}

_STAMPED = "std_msgs/Header header"
_ROS2 = {
    "raw": (
        "sensor_msgs/msg/Image",
        f"{_STAMPED};uint32 height;uint32 width;string encoding;uint8 is_bigendian;uint32 step;"
        "uint8[] data",
    ),
    "compressed": ("sensor_msgs/msg/CompressedImage", f"{_STAMPED};string format;uint8[] data"),
    "video": (
        "foxglove_msgs/msg/CompressedVideo",
        "builtin_interfaces/Time timestamp;string frame_id;uint8[] data;string format",
    ),
    "joints": (
        "sensor_msgs/msg/JointState",
        f"{_STAMPED};string[] name;float64[] position;float64[] velocity;float64[] effort",
    ),
    "pose": ("geometry_msgs/msg/PoseStamped", f"{_STAMPED};geometry_msgs/Pose pose"),
    "dynamic": (
        "control_msgs/msg/DynamicJointState",
        f"{_STAMPED};string[] joint_names;InterfaceValue[] interface_values",
    ),
    "models": ("gazebo_msgs/msg/ModelStates", "string[] name;geometry_msgs/Pose[] pose"),
    "floats": ("std_msgs/msg/Float64MultiArray", "MultiArrayLayout layout;float64[] data"),
    "text": ("std_msgs/msg/String", "string data"),
}
_ROS2_PARTS = {
    "std_msgs/Header": "builtin_interfaces/Time stamp;string frame_id",
    "builtin_interfaces/Time": "int32 sec;uint32 nanosec",
    "std_msgs/MultiArrayLayout": "MultiArrayDimension[] dim;uint32 data_offset",
    "std_msgs/MultiArrayDimension": "string label;uint32 size;uint32 stride",
    "control_msgs/InterfaceValue": "string[] interface_names;float64[] values",
    "geometry_msgs/Pose": "Point position;Quaternion orientation",
    "geometry_msgs/Point": "float64 x;float64 y;float64 z",
    "geometry_msgs/Quaternion": "float64 x;float64 y;float64 z;float64 w",
}
_PROTOBUF = {
    "raw": (
        "foxglove.RawImage",
        "time timestamp;fixed32 width;fixed32 height;string encoding;fixed32 step;bytes data",
    ),
    "compressed": ("foxglove.CompressedImage", "time timestamp;bytes data;string format"),
    "video": (
        "foxglove.CompressedVideo",
        "time timestamp;string frame_id;bytes data;string format",
    ),
    "joints": (
        "robot.JointState",
        "time timestamp;string[] name;double[] position;double[] velocity;double[] effort",
    ),
    "floats": ("robot.Floats", "double[] data"),
    "text": ("robot.Text", "string data"),
}


@dataclass(frozen=True)
class Message:
    topic: str
    kind: str  # A key of `_ROS2`.
    fields: dict
    stamp: int  # It is written only if the kind has a stamp.
    log_time: int


def times(count, fps, start_s=0.0):
    """Returns the stamps of `count` messages at a steady rate."""
    return [START + round(start_s * 1e9) + int(n * 10**9 / Fraction(fps)) for n in range(count)]


def messages(topic, kind, fields, stamps):
    """Returns a message for each of `fields`, logged at its stamp."""
    return [Message(topic, kind, f, int(t), int(t)) for f, t in zip(fields, stamps, strict=True)]


def shifted(some, stamp_s=0.0, log_s=0.0):
    """Returns the messages with later stamps or log times."""
    stamp, log = round(stamp_s * 1e9), round(log_s * 1e9)
    return [replace(m, stamp=m.stamp + stamp, log_time=m.log_time + log) for m in some]


def camera(topic, frames, stamps, form="jpeg", *, padding=0, quality=90, gop=10, x264=""):
    """Returns a camera's messages.

    `form` is jpeg, png, h264, or a raw encoding such as rgb8 or 16UC1. Colour frames are given as
    RGB [N, H, W, 3], and the others as [N, H, W] of the stored type.
    """
    if form == "h264":
        fields = [{"format": form, "data": data} for data, _ in h264_packets(frames, gop, x264)]
        return messages(topic, "video", fields, stamps)
    if form in ("jpeg", "png"):
        fields = [{"format": form, "data": image_file(f, form, quality)} for f in frames]
        return messages(topic, "compressed", fields, stamps)
    return messages(topic, "raw", [_raw_image(f, form, padding) for f in frames], stamps)


def joints(topic, positions, stamps, names=JOINTS, seed=None):
    """Returns JointState messages. With a seed, all but the first list joints in any order."""
    random, fields = np.random.default_rng(seed), []
    for position in np.asarray(positions, float):
        is_shuffled = seed is not None and fields
        order = random.permutation(len(names)) if is_shuffled else np.arange(len(names))
        fields.append({"name": [names[at] for at in order], "position": position[order].tolist()})
    return messages(topic, "joints", fields, stamps)


def floats(topic, values, stamps):
    """Returns messages of numbers that have neither names nor a stamp."""
    return messages(topic, "floats", [{"data": list(map(float, v))} for v in values], stamps)


def text(topic, texts, stamps):
    return messages(topic, "text", [{"data": one} for one in texts], stamps)


def image_file(frame, form="jpeg", quality=90):
    Image.fromarray(frame).save(buffer := io.BytesIO(), form, quality=quality)
    return buffer.getvalue()


def h264_packets(frames, gop=10, x264=""):
    """Returns each Annex B packet in decoding order, with its frame's number."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 30), 1
    options = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes=0:log=-1:{x264}"
    encoder.options = {"preset": "veryfast", "crf": "20", "x264-params": options.rstrip(":")}
    packets = []
    for number, frame in enumerate(frames):
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
        picture.pts = number
        packets += encoder.encode(picture)
    return [(bytes(packet), packet.pts) for packet in packets + encoder.encode(None)]


def write_bag(path, *topics, encoding="ros2", metadata=None, compression="zstd", **options):
    """Writes topics into one file, in the order of their log times, and returns its path.

    `metadata` is {record's name: {key: text}}. `options` are those of `mcap.writer.Writer`, such as
    `chunk_size`, `use_chunking` and `index_types`.
    """
    listed = sorted((m for topic in topics for m in topic), key=lambda m: m.log_time)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        writer = Writer(file, compression=CompressionType[compression.upper()], **options)
        writer.start("ros2" if encoding == "ros2" else "")
        for name, values in (metadata or {}).items():
            writer.add_metadata(name, values)
        channels = {}
        for schema, channel, message in _serialised(listed, encoding):
            if channel.topic not in channels:
                number = writer.register_schema(schema.name, schema.encoding, schema.data)
                channels[channel.topic] = writer.register_channel(
                    channel.topic, channel.message_encoding, number
                )
            writer.add_message(
                channels[channel.topic], message.log_time, message.data, message.publish_time
            )
        writer.finish()
    return Path(path)


def write_json_bag(path, **topics):
    """Writes each topic's JSON messages, without a schema, at 30 Hz."""
    with open(path, "wb") as file:
        (writer := Writer(file)).start()
        for topic, listed in topics.items():
            channel = writer.register_channel(topic, "json", 0)
            for message, time in zip(listed, times(len(listed), 30), strict=True):
                writer.add_message(channel, time, json.dumps(message).encode(), time)
        writer.finish()
    return Path(path)


def write_rosbag2(folder, *topics, splits=2, custom_data=None, **options):
    """Writes one bag as rosbag2 does: a folder of split files, and a metadata.yaml."""
    listed = sorted((m for topic in topics for m in topic), key=lambda m: m.log_time)
    names = [f"{Path(folder).name}_{number}.mcap" for number in range(splits)]
    for name, part in zip(names, np.array_split(np.arange(len(listed)), splits), strict=True):
        write_bag(Path(folder) / name, [listed[at] for at in part], **options)
    about = {"version": 8, "storage_identifier": "mcap", "relative_file_paths": names}
    about |= {"compression_format": "", "compression_mode": "", "custom_data": custom_data}
    (Path(folder) / "metadata.yaml").write_text(yaml.dump({"rosbag2_bagfile_information": about}))
    return Path(folder)


def marked_topics(episode, length, fps=30, form="jpeg", frames=None, **camera_options):
    """Returns the topics of `STREAMS`, at one rate, with the values of `marked_episode`.

    `frames` replaces the marked ones: an array for `CAMERA`, or arrays by topic.
    """
    stamps, values = times(length, fps), marked_episode(episode, length, cameras=())
    frames = marked_frames(episode, length) if frames is None else frames
    cameras = frames if isinstance(frames, dict) else {CAMERA: frames}
    return [
        *(camera(topic, some, stamps, form, **camera_options) for topic, some in cameras.items()),
        joints("/joint_states", values["observation.state"], stamps, seed=episode),
        joints("/joint_commands", values["action"], stamps),
    ]


def write_bags(root, lengths, fps=30, form="jpeg", frames=None, gop=10, **options):
    """Writes a bag of `marked_topics` for each length, with the task "task N" in its metadata.

    `frames` is a function of the episode and its length. `options` are those of `write_bag`.
    """
    for episode, length in enumerate(lengths):
        given = frames(episode, length) if frames else None
        metadata = {"episode": {"task": f"task {episode % 3}"}}
        topics = marked_topics(episode, length, fps, form, given, gop=gop)
        write_bag(Path(root) / f"episode_{episode}.mcap", *topics, metadata=metadata, **options)
    return Path(root)


def _raw_image(frame, encoding, padding):
    pixels = frame[..., ::-1] if encoding.startswith("bgr") else frame
    if encoding in ("rgba8", "bgra8"):
        pixels = np.dstack([pixels, np.full(frame.shape[:2], 255, np.uint8)])
    rows = np.ascontiguousarray(pixels).view(np.uint8).reshape(len(frame), -1)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=77)
    size = {"height": frame.shape[0], "width": frame.shape[1], "step": rows.shape[1]}
    order = {"is_bigendian": 1} if frame.dtype.byteorder == ">" else {}
    return size | order | {"encoding": encoding, "data": rows.tobytes()}


def _serialised(listed, encoding):
    """Yields each message's schema, channel and record, as its encoding's own writer makes them."""
    buffer, none = io.BytesIO(), CompressionType.NONE
    writer = (Ros2Writer if encoding == "ros2" else ProtobufWriter)(buffer, compression=none)
    schema_of = functools.cache(lambda kind: writer.register_msgdef(*_ros2_schema(kind)))
    for m in listed:
        seconds, nanos = divmod(m.stamp, 10**9)
        if encoding == "ros2":
            stamp = {"sec": seconds, "nanosec": nanos}
            fields = m.fields | {"header": {"stamp": stamp}, "timestamp": stamp}
            writer.write_message(m.topic, schema_of(m.kind), fields, m.log_time)
        else:
            stamp = {"timestamp": {"seconds": seconds, "nanos": nanos}}
            fields = m.fields | (stamp if "timestamp" in _PROTOBUF[m.kind][1] else {})
            writer.write_message(m.topic, _protobuf_class(m.kind)(**fields), m.log_time, m.log_time)
    writer.finish()
    buffer.seek(0)
    return NonSeekingReader(buffer).iter_messages(log_time_order=False)


def _ros2_schema(kind):
    name, fields = _ROS2[kind]
    parts = [fields, *(f"MSG: {part};{lines}" for part, lines in _ROS2_PARTS.items())]
    return name, f";{'=' * 80};".join(parts).replace(";", "\n")


@functools.cache
def _protobuf_class(kind):
    name, fields = _PROTOBUF[kind]
    package, short = name.split(".")
    pool, time = descriptor_pool.DescriptorPool(), timestamp_pb2.DESCRIPTOR
    pool.AddSerializedFile(time.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{short}.proto", package=package, syntax="proto3", dependency=[time.name]
    )
    message = file.message_type.add(name=short)
    for number, (declared, field) in enumerate(map(str.split, fields.split(";")), 1):
        label = "LABEL_REPEATED" if declared.endswith("[]") else "LABEL_OPTIONAL"
        about = {"type": f"TYPE_{declared.removesuffix('[]').upper()}"}
        if declared == "time":
            about = {"type": "TYPE_MESSAGE", "type_name": ".google.protobuf.Timestamp"}
        message.field.add(name=field, number=number, label=label, **about)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
