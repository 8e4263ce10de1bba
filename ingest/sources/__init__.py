"""Episodes, rows and video files behind one interface, `DatasetSource`, with a file per format."""
