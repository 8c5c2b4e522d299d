"""What a run will hold on each device, worked out from its models' configs alone."""
