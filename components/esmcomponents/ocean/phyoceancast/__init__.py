"""PhyOceanCast: diffusion of the next change, conditioned by a spherical graph network and a physics module."""
