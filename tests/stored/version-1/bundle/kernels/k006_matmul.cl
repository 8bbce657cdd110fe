/* Layers: '/classifier/Gemm'
 * Method: matmul, [4 x 128] by [128 x 10] in register tiles of 4x4
 */
kernel void k006_matmul(
    global const float* restrict w0, const int w0_at,
    global const float* restrict x0, const int x0_at,
    global float* restrict y0, const int y0_at,
    global const float* restrict w1, const int w1_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    w0 += w0_at;
    x0 += x0_at;
    y0 += y0_at;
    w1 += w1_at;
    const int g = 0, down = 0;
    // The last tile steps back to fit, and skips the rows that the one before it stores.
    const int m0 = 0;
    #pragma unroll 1
    for (int turn = 0; turn < 1; ++turn) {
        float4 sum0_0 = 0.0f;
        float4 sum1_0 = 0.0f;
        float4 sum2_0 = 0.0f;
        float4 sum3_0 = 0.0f;
        #pragma unroll 1
        for (int tap = 0; tap < 1; ++tap) {
            #pragma unroll 2
            for (int c = 0; c < 128; ++c) {
                const float4 t0 = *(global const float4*)(w0 + (item * 512 + c * 4));
                const float4 b0 = t0;
                const float t1 = x0[c];
                const float a0 = t1;
                sum0_0 += a0 * b0;
                const float t2 = x0[c + 128];
                const float a1 = t2;
                sum1_0 += a1 * b0;
                const float t3 = x0[c + 256];
                const float a2 = t3;
                sum2_0 += a2 * b0;
                const float t4 = x0[c + 384];
                const float a3 = t4;
                sum3_0 += a3 * b0;
            }
        }
        const float2 sums[4][2] = {
            {sum0_0.s01, sum0_0.s23, },
            {sum1_0.s01, sum1_0.s23, },
            {sum2_0.s01, sum2_0.s23, },
            {sum3_0.s01, sum3_0.s23, },
        };
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            #pragma unroll
            for (int j = 0; j < 2; ++j) {
                if ((item * 2 + j < 5)) {
                    const float2 t5 = *(global const float2*)(w1 + (item * 4 + j * 2));
                    const float2 t6 = sums[i][j] + t5;
                    *(global float2*)(y0 + (i * 10 + item * 4 + j * 2)) = t6;
                }
            }
        }
    }
}
