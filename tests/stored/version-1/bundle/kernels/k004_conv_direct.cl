/* Layers: '/head/conv/Conv', '/head/norm/BatchNormalization', '/head/norm/Relu'
 * Method: conv direct, 512 rows in vectors of 4; 1 reduction(s) of 144 steps by teams of 1
 */
kernel void k004_conv_direct(
    global const float* restrict x0, const int x0_at,
    global const float* restrict w0, const int w0_at,
    global float* restrict y0, const int y0_at,
    global const float* restrict w1, const int w1_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    x0 += x0_at;
    w0 += w0_at;
    y0 += y0_at;
    w1 += w1_at;
    float4 total0 = (float4)(0.0f);
    for (int r0 = 0; r0 < 3; r0 += 1) {
        for (int r1 = 0; r1 < 3; r1 += 1) {
            for (int r2 = 0; r2 < 16; r2 += 1) {
                const int t0 = item >> 5;
                const int t1 = t0 & 3;
                const int t2 = item >> 3;
                const int t3 = t2 & 3;
                const int t4 = (r0 + t1 > 0) && (r0 + t1 < 5) && (r1 + t3 > 0) && (r1 + t3 < 5);
                const float t5 = t4 ? x0[t4 ? r0 * 64 + t2 * 16 + r1 * 16 + r2 - 80 : 0] : 0.0f;
                const int t6 = item & 7;
                const float4 t7 = *(global const float4*)(w0 + (r0 * 1536 + r1 * 512 + r2 * 32 + t6 * 4));
                const float4 t8 = (float4)(t5) * t7;
                const float4 t9 = total0 + t8;
                total0 = t9;
            }
        }
    }
    const int t10 = item & 7;
    const float4 t11 = *(global const float4*)(w1 + (t10 * 4));
    const float4 t12 = total0 + t11;
    const float4 t13 = t12 < (float4)(0.0f) ? (float4)(0.0f) : t12;
    *(global float4*)(y0 + (item * 4)) = t13;
}
