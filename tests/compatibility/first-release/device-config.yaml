nvidia:
  resourceCountName: nvidia.com/gpu
  resourceMemoryName: nvidia.com/gpumem
  defaultMemory: 2048
  defaultCores: 10
