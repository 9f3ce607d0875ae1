# What a wheel holds besides its two Python packages. Installing strips the search paths that lead to the build's torch.
install(TARGETS gloam gloam_ops DESTINATION gloam_native)
if(GLOAM_HAS_CUDA)
  install(TARGETS gloam_cuda DESTINATION gloam_native)
endif()
install(FILES "${PROJECT_BINARY_DIR}/torch-version.txt" DESTINATION gloam_native)
# The worker has a folder to itself, so that any Python can be given it without all else that is installed here.
install(DIRECTORY python/gloam_worker DESTINATION gloam_native/python PATTERN __pycache__ EXCLUDE)
