"""Where a step's batch comes from: sampled groups, or stored examples."""
