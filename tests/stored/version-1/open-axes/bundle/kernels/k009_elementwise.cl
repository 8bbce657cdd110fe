/* Layers: 'NonMaxSuppression picked'
 * Method: elementwise, 4 rows in vectors of 1
 */
kernel void k009_elementwise(
    global uchar* restrict y0, const int y0_at,
    global const int* restrict x0, const int x0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    y0 += y0_at;
    x0 += x0_at;
    const int t0 = x0[item];
    const int t1 = 0 <= t0;
    y0[item] = t1;
}
