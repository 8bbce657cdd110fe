/* Layers: '/head/norm/MaxPool', '/head/norm/Flatten'
 * Method: window, 128 rows in vectors of 4; 1 reduction(s) of 4 steps by teams of 1
 */
kernel void k005_window(
    global const float* restrict x0, const int x0_at,
    global float* restrict y0, const int y0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    x0 += x0_at;
    y0 += y0_at;
    float4 total0 = (float4)((-INFINITY));
    #pragma unroll 2
    for (int r0 = 0; r0 < 2; r0 += 1) {
        #pragma unroll 2
        for (int r1 = 0; r1 < 2; r1 += 1) {
            const int t0 = item >> 4;
            const int t1 = item >> 3;
            const int t2 = t1 & 1;
            const int t3 = item & 7;
            const float4 t4 = *(global const float4*)(x0 + (t0 * 256 + r0 * 128 + t2 * 64 + r1 * 32 + t3 * 4));
            const float4 t5 = total0 < t4 || t4 != t4 ? t4 : total0;
            total0 = t5;
        }
    }
    const int t6 = item >> 5;
    const int t7 = item & 7;
    const int t8 = item >> 3;
    const int t9 = t8 & 3;
    y0[t6 * 128 + t7 * 16 + t9] = (total0).s0;
    y0[t6 * 128 + t7 * 16 + t9 + 4] = (total0).s1;
    y0[t6 * 128 + t7 * 16 + t9 + 8] = (total0).s2;
    y0[t6 * 128 + t7 * 16 + t9 + 12] = (total0).s3;
}
