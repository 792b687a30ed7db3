"""The one seam for devices. No code outside this folder asks which device it runs on."""
