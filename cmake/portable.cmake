# A toolchain file that builds against glibc 2.17. scripts/portable gives it SYSROOT and PROCESSOR.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES SYSROOT PROCESSOR)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ${PROCESSOR})
set(CMAKE_SYSROOT ${SYSROOT})
if(PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_C_COMPILER gcc)
else()
  set(CMAKE_C_COMPILER ${PROCESSOR}-linux-gnu-gcc)
endif()

# Debian's compilers look in their own glibc before the sysroot, so its folders are all named here.
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=include
  OUTPUT_VARIABLE compiler_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
set(CMAKE_C_FLAGS_INIT
  "-nostdinc -isystem \"${compiler_headers}\" -isystem =/usr/include -B\"${SYSROOT}/usr/lib64\"")
# These would call functions that musl lacks.
string(APPEND CMAKE_C_FLAGS_INIT " -U_FORTIFY_SOURCE -D__NO_STRING_INLINES")
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-L=/lib64 -L=/usr/lib64 -Wl,-z,relro")
endforeach()

set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(CMAKE_LIBRARY_PATH /usr/lib64)
if(NOT PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_CROSSCOMPILING_EMULATOR qemu-${PROCESSOR} -L ${SYSROOT})
endif()
