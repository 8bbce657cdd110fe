/* Layers: 'NonMaxSuppression picked'
 * Method: sort partition, placing runs of 64, in lines of 4
 */
kernel void k011_sort_partition(
    global const int* restrict x0, const int x0_at,
    global const uchar* restrict x1, const int x1_at,
    global int* restrict y0, const int y0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    x0 += x0_at;
    x1 += x1_at;
    y0 += y0_at;
    const int own = 0, first = own * 64, end = min(first + 64, 4);
    int ahead = 0, behind = first;
    for (int other = 0; other < 1; ++other) {
        const int t0 = x0[0];
        const int tally = t0;
        if (other < own) ahead += tally;
        else behind += tally;
    }
    for (int origin = first; origin < end; ++origin) {
        const int t1 = x1[origin] != 0;
        const int value = t1;
        const int leads = value == 1, rank = leads ? ahead : behind;
        ahead += leads;
        behind += !leads;
        if (rank < 4) {
            y0[rank] = origin;
        }
    }
}
