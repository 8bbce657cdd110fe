/* Intel's matrix instructions and block reads of local memory, on a driver that has only its sub-groups. */
#undef cl_intel_subgroup_matrix_multiply_accumulate
#undef cl_intel_subgroup_local_block_io
#define cl_intel_subgroup_matrix_multiply_accumulate 1
#define cl_intel_subgroup_local_block_io 1

#define BLOCK(type, p) (type##8)(WORD(p, 0), WORD(p, 1), WORD(p, 2), WORD(p, 3), WORD(p, 4), WORD(p, 5), WORD(p, 6), WORD(p, 7))
#define WORD(p, i) (p)[get_sub_group_local_id() + i * get_max_sub_group_size()]
#define intel_sub_group_block_read8(p) BLOCK(uint, p)
#define intel_sub_group_block_read_us8(p) BLOCK(ushort, p)

/* Element m of each lane's `a` is that lane's slice of row m. A lane's `b` is its own column. */
#define MAD(sum, lanes, slice, name, a_type, b_type, K, term)                                 \
    __attribute__((overloadable, noinline)) sum##8 name(a_type a, b_type b, sum##8 sums) {          \
        for (int m = 0; m < 8; ++m) {                                                               \
            slice row[lanes];                                                                       \
            for (int lane = 0; lane < lanes; ++lane) row[lane] = intel_sub_group_shuffle((int)a[m], lane); \
            for (int k = 0; k < K; ++k) sums[m] += term;                                            \
        }                                                                                           \
        return sums;                                                                                \
    }
#define AT_BOTH_WIDTHS(sum, name, b_type, K, term) \
    MAD(sum, 8, int, name, int8, b_type, K, term) MAD(sum, 16, short, name, short8, b_type, K, term)

AT_BOTH_WIDTHS(float, intel_sub_group_f16_f16_matrix_mad_k16, int8, 16, vload_half(k, (half*)row) * vload_half(k, (half*)&b))
AT_BOTH_WIDTHS(int, intel_sub_group_i8_u8_matrix_mad_k32, uint8, 32, ((char*)row)[k] * ((uchar*)&b)[k])
