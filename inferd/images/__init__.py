"""From the images that clients send to the pixels that a vision tower takes."""
