/* Layers: 'NonMaxSuppression picked'
 * Method: elementwise, 4 rows in vectors of 1
 */
kernel void k012_elementwise(
    global int* restrict y0, const int y0_at,
    global const int* restrict x0, const int x0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    y0 += y0_at;
    x0 += x0_at;
    const int t0 = x0[item];
    const int t1 = 4 == 0 ? 0 : 4 == -1 ? -t0 : t0 / 4;
    const int t2 = 1 == 0 ? 0 : 1 == -1 ? 0 : t1 % 1;
    y0[item] = t2;
}
