"""Reading weights: where tensors come from, and the formats in which matrices are stored."""
