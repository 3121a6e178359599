# What `cmake --install` puts under a prefix, or `pip install .` adds to python/shoal. Both are laid out as the build
# folder is.

if(SKBUILD)
  set(prefix shoal)
else()
  set(prefix .)
endif()

# shoal_install(TARGET FOLDER). It looks for torch beside the package, and then where torch was at the build.
function(shoal_install target folder)
  set(paths $ORIGIN)
  if(SKBUILD)
    file(RELATIVE_PATH beside /${folder} /torch/lib)
    list(PREPEND paths $ORIGIN/${beside})
  endif()
  if(NOT torch_root MATCHES /pip-build-env-) # That one is deleted.
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    # That leaves out folders within the checkout, where an environment often is.
    list(APPEND paths ${torch_root}/lib)
  endif()
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${paths}")
  install(TARGETS ${target} DESTINATION ${folder})
endfunction()

shoal_install(shoal ${prefix}/bin)
foreach(module shoal_mpi shoal_cuda shoal_xpu)
  if(TARGET ${module})
    shoal_install(${module} ${prefix}/lib)
  endif()
endforeach()
if(TARGET shoal_arrow)
  shoal_install(shoal_arrow ${prefix}/lib)
  get_target_property(paths shoal_arrow INSTALL_RPATH)
  set_target_properties(shoal_arrow PROPERTIES INSTALL_RPATH "$ORIGIN/shoal-arrow;${paths}")
  install(DIRECTORY ${arrow_folder} DESTINATION ${prefix}/lib)
endif()
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib DESTINATION ${prefix}
  FILES_MATCHING PATTERN *.missing PATTERN libshoal_kernels_sycl.so)
install(FILES ${xgrammar_root}/LICENSE ${xgrammar_root}/NOTICE DESTINATION ${prefix}/share/licenses/xgrammar)

if(SKBUILD)
  shoal_install(shoal_native shoal)
  install(FILES ${PROJECT_BINARY_DIR}/torch-version.txt DESTINATION shoal)
  install(FILES python/_shoal_installation.py DESTINATION .)
  return()
endif()

shoal_install(shoal_library lib)
install(DIRECTORY include/shoal DESTINATION include)
include(CMakePackageConfigHelpers)
configure_package_config_file(cmake/ShoalConfig.cmake.in ShoalConfig.cmake INSTALL_DESTINATION lib/cmake/Shoal)
write_basic_package_version_file(ShoalConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ShoalConfig.cmake ${PROJECT_BINARY_DIR}/ShoalConfigVersion.cmake
  DESTINATION lib/cmake/Shoal)
