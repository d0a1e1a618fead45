// What the core and the back ends need to multiply by a packed B. For host code.
#ifndef SMM_CORE_PACK_H
#define SMM_CORE_PACK_H

#include "core/operand.h"
#include "core/pack_job.h"

/// Comes before a packed B is resolved. It describes B as unpacking lays it out in scratch memory.
void smm_packing_clear_strides(smm_gemm_desc *desc);

/// Comes after that. Checks `b_packing` against B, and puts the packed buffer in place of B's footprints.
smm_status smm_packing_resolve(const smm_gemm_desc *desc, smm_operand_footprints *footprints);

/// The scratch memory, a multiple of 128 bytes, for a plan's B once it is unpacked.
size_t smm_unpacked_bytes(const smm_gemm_desc *desc);

/// The job that unpacks B into `scratch`, which starts on 16 bytes. It points `args` at the result.
smm_pack_job smm_unpacking_job(const smm_gemm_desc *desc, void *scratch, smm_gemm_args *args);

#endif
