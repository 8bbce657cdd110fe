/* Layers: 'NonMaxSuppression picked'
 * Method: elementwise, 12 rows in vectors of 1
 */
kernel void k013_elementwise(
    global long* restrict y0, const int y0_at,
    global const int* restrict x0, const int x0_at,
    global const int* restrict x1, const int x1_at,
    global const int* restrict x2, const int x2_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    y0 += y0_at;
    x0 += x0_at;
    x1 += x1_at;
    x2 += x2_at;
    const int t0 = (int)((uint)item % 3u);
    const int t1 = (int)((uint)item / 3u);
    const int t2 = (t0 > 0) && (t0 < 2);
    const int t3 = x0[t2 ? t1 : 0];
    const int t4 = x2[(t0 > 1) ? t1 : 0];
    const int t5 = t4 + 4;
    const int t6 = t4 < 0;
    const int t7 = t6 ? t5 : t4;
    const int t8 = clamp(t7, 0, 3);
    const int t9 = x1[(t0 > 1) ? t8 : 0];
    const int t10 = (t0 < 2) ? t3 : t9;
    const int t11 = (t0 < 1) ? x0[(t0 < 1) ? t1 : 0] : t10;
    const long t12 = (long)t11;
    y0[item] = t12;
}
