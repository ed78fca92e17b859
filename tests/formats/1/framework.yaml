schema_version: 1
name: ours
vocab_multiple: 8
fuse_projections: true
launch_interval: 5 us
job: {zero: 1}
