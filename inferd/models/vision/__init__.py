"""Vision towers, which turn an image into the embeddings of its tokens."""
