/* Layers: 'NonMaxSuppression picked', 'picked (trim)'
 * Method: reduce, 1 rows in vectors of 1; 1 reduction(s) of 4 steps by teams of 1
 */
kernel void k015_reduce(
    global const uchar* restrict x0, const int x0_at,
    global int* restrict y0, const int y0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    x0 += x0_at;
    y0 += y0_at;
    int total0 = 0;
    #pragma unroll 4
    for (int r0 = 0; r0 < 4; r0 += 1) {
        const int t0 = x0[r0] != 0;
        const int t1 = (int)t0;
        const int t2 = total0 + t1;
        total0 = t2;
    }
    y0[0] = total0;
}
