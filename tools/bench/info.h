#ifndef BENCH_INFO_H
#define BENCH_INFO_H

/// Lists the devices, back ends and kernels.
void print_info(void);

#endif
