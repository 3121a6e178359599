# What `pip install .` adds to python/shoal. The package is laid out as the build folder is.

# shoal_install(TARGET FOLDER). It looks for torch beside the package, and then where torch was at the build.
function(shoal_install target folder)
  file(RELATIVE_PATH beside /${folder} /torch/lib)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/${beside};$ORIGIN")
  if(NOT torch_root MATCHES /pip-build-env-) # That one is deleted.
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    # That leaves out folders within the checkout, where an environment often is.
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${torch_root}/lib)
  endif()
  install(TARGETS ${target} DESTINATION ${folder})
endfunction()

shoal_install(shoal shoal/bin)
shoal_install(shoal_native shoal)
foreach(module shoal_mpi shoal_cuda shoal_xpu)
  if(TARGET ${module})
    shoal_install(${module} shoal/lib)
  endif()
endforeach()

install(DIRECTORY ${PROJECT_BINARY_DIR}/lib DESTINATION shoal
  FILES_MATCHING PATTERN *.missing PATTERN libshoal_kernels_sycl.so)
install(FILES ${PROJECT_BINARY_DIR}/torch-version.txt DESTINATION shoal)
install(FILES python/_shoal_installation.py DESTINATION .)
