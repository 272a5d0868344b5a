"""What every other package builds on: boxes, options, registries, seeding and files."""
