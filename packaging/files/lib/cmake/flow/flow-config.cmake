# find_package(flow) defines flow::flow (libflow.so) and flow::static (libflow.a).
if(TARGET flow::flow)
  return()
endif()

# The real path, since /lib is often a link to /usr/lib and there is no /include.
get_filename_component(_flow_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_flow_prefix "${_flow_prefix}/../../.." ABSOLUTE)

add_library(flow::flow SHARED IMPORTED)
set_target_properties(flow::flow PROPERTIES
  IMPORTED_LOCATION "${_flow_prefix}/lib/libflow.so"
  IMPORTED_SONAME libflow.so
  INTERFACE_INCLUDE_DIRECTORIES "${_flow_prefix}/include"
  INTERFACE_LINK_LIBRARIES "-pthread")

add_library(flow::static STATIC IMPORTED)
set_target_properties(flow::static PROPERTIES
  IMPORTED_LOCATION "${_flow_prefix}/lib/libflow.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_flow_prefix}/include"
  INTERFACE_LINK_LIBRARIES "-pthread;dl;m;rt;util")

unset(_flow_prefix)
