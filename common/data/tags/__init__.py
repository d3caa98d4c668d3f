"""Tags of images, from label files and sidecars in the forms that people have them."""
