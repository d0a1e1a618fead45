# Run by smm_add_kernel(): compiles SOURCE to STEM.fatbin, checks ptxas's report (kept as STEM.log), and writes STEM.c,
# which embeds the result.

string(REPLACE "|" ";" FLAGS "${FLAGS}")
execute_process(
    COMMAND ${NVCC} -fatbin -std=c++20 -O3 -Xptxas -v -Xfatbin -compress-all ${FLAGS} -DSMM_KERNEL_NAME=${NAME}
            -MD -MF ${STEM}.d -MT ${STEM}.c -o ${STEM}.fatbin ${SOURCE}
    RESULT_VARIABLE failed
    OUTPUT_VARIABLE report
    ERROR_VARIABLE report)
file(WRITE ${STEM}.log "${report}")
if(failed)
    message(FATAL_ERROR "${report}")
endif()

# ptxas mentions serialised wgmma (C75xx) only in passing, though it can halve a kernel's speed.
if(report MATCHES "C75[0-9][0-9]|[1-9][0-9]* bytes spill|warning")
    set(severity WARNING)
    if(STRICT)
        set(severity FATAL_ERROR)
    endif()
    message(${severity} "Kernel ${NAME} spills, serialises wgmma or draws a warning:\n${report}")
endif()

file(WRITE ${STEM}.c "#include \"cuda/driver.h\"
__asm__(\".pushsection .rodata\\n.balign 16\\nsmm_fatbin_${NAME}:\\n.incbin \\\"${STEM}.fatbin\\\"\\n.popsection\");
extern const unsigned char smm_fatbin_${NAME}[] __attribute__((visibility(\"hidden\")));
smm_cuda_image smm_image_${NAME} = {.name = \"${NAME}\", .fatbin = smm_fatbin_${NAME}};
")
