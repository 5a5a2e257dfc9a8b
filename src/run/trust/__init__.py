"""A saved run may be a stranger's: what its config asks for, where its files lead, and whose it is."""
