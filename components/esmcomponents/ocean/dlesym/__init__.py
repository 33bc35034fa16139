"""DLESyM-Ocean: a noise-conditioned U-Net on HEALPix."""
