"""Pure tensor maths: losses, advantages, reward shaping and KL control."""
