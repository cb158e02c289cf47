# yaml-language-server: $schema=../autodeploy/config/schema.json
plugins: [fuse_add_layer_norm.py]
transforms:
  fuse_add_layer_norm: {before: fold_residual}
