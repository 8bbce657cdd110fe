/* Layers: 'NonMaxSuppression picked'
 * Method: sort tally, counting in runs of 64, in lines of 4
 */
kernel void k010_sort_tally(
    global const uchar* restrict x0, const int x0_at,
    global int* restrict y0, const int y0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    x0 += x0_at;
    y0 += y0_at;
    const int first = 0, end = min(first + 64, 4);
    int tally = 0;
    for (int at = first; at < end; ++at) {
        const int t0 = x0[at] != 0;
        const int value = t0;
        tally += value == 1;
    }
    y0[0] = tally;
}
