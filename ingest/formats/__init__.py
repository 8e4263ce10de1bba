"""LeRobot's files: metadata, parquet and MP4. Format versions end here."""
