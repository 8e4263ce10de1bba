"""What happens to a sample's values after reading. Shared by training and serving."""
