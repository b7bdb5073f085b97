"""From a spec to a loaded kernel. Nothing here but `loader` needs torch, so build workers start quickly."""
