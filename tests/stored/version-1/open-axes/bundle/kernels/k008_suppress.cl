/* Layers: 'NonMaxSuppression picked'
 * Method: suppress, picking up to 4 of 6 boxes, with 4 compared at a time
 */
kernel void k008_suppress(
    global float* restrict y0, const int y0_at,
    global int* restrict y1, const int y1_at,
    global const float* restrict x0, const int x0_at,
    global const uchar* restrict x1, const int x1_at,
    global const float* restrict x2, const int x2_at,
    global int* restrict y2, const int y2_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    y0 += y0_at;
    y1 += y1_at;
    x0 += x0_at;
    x1 += x1_at;
    x2 += x2_at;
    y2 += y2_at;
    {
        #pragma OPENCL FP_CONTRACT OFF
        const int line = 0, member = 0;
        global float* score = y0 + line * 40;
        global float* low0 = score + 8;
        global float* low1 = score + 16;
        global float* high0 = score + 24;
        global float* high1 = score + 32;
        global int* origin = y1 + line * 8;
        int end = member;
        for (int at = member; at < 6; at += 1) {
            const float t0 = x0[at];
            const int t1 = x1[at] != 0;
            const float t2 = t1 ? t0 : NAN;
            const float merit = t2;
            if (merit == merit) {
                score[end] = merit;
                const float t3 = x2[at * 4];
                const float t4 = x2[at * 4 + 2];
                const float t5 = t3 > t4 || t4 != t4 ? t4 : t3;
                low0[end] = t5;
                const float t6 = x2[at * 4 + 1];
                const float t7 = x2[at * 4 + 3];
                const float t8 = t6 > t7 || t7 != t7 ? t7 : t6;
                low1[end] = t8;
                const float t9 = x2[at * 4];
                const float t10 = x2[at * 4 + 2];
                const float t11 = t9 < t10 || t10 != t10 ? t10 : t9;
                high0[end] = t11;
                const float t12 = x2[at * 4 + 1];
                const float t13 = x2[at * 4 + 3];
                const float t14 = t12 < t13 || t13 != t13 ? t13 : t12;
                high1[end] = t14;
                origin[end] = at;
                end += 1;
            }
        }
        // A quotient rounds to more than the limit if it exceeds the limit by half a step. No division need be exact for this.
        const float limit = 0.3f;
        const float half_step = 0.5f * (as_float(as_int(limit) + 1) - limit);
        float winner_low0 = NAN, winner_low1 = NAN, winner_high0 = NAN, winner_high1 = NAN;
        int winner = -1, picked = 0;
        while (picked < 4) {
            for (int slot = end; slot % 4; ++slot) {
                score[slot] = low0[slot] = low1[slot] = high0[slot] = high1[slot] = NAN;
                origin[slot] = 0;
            }
            const float winner_area = (winner_high0 - winner_low0) * (winner_high1 - winner_low1);
            float4 bests = -INFINITY;
            int4 leaders = INT_MAX, lefts = 0;
            for (int slot = member; slot < end; slot += 4) {
                const float4 own_low0 = *(global float4*)(low0 + slot);
                const float4 own_low1 = *(global float4*)(low1 + slot);
                const float4 own_high0 = *(global float4*)(high0 + slot);
                const float4 own_high1 = *(global float4*)(high1 + slot);
                const float4 side0 = (own_high0 < winner_high0 ? own_high0 : (float4)winner_high0) - (own_low0 > winner_low0 ? own_low0 : (float4)winner_low0);
                const float4 side1 = (own_high1 < winner_high1 ? own_high1 : (float4)winner_high1) - (own_low1 > winner_low1 ? own_low1 : (float4)winner_low1);
                const float4 shared = side0 * side1;
                const float4 either = (own_high0 - own_low0) * (own_high1 - own_low1) + winner_area - shared;
                const int4 overlaps = side0 > 0.0f && side1 > 0.0f && fma((float4)(-limit), either, shared) > half_step * either;
                const int4 at = *(global int4*)(origin + slot);
                const float4 merit = overlaps || at == winner ? (float4)NAN : *(global float4*)(score + slot);
                *(global float4*)(score + slot) = merit;
                const int4 leads = merit > bests || (merit == bests && at < leaders);
                bests = leads ? merit : bests;
                leaders = leads ? at : leaders;
                lefts += (merit == merit) & 1;
            }
            float best = bests.s0;
            int left = lefts.s0;
            winner = leaders.s0;
            left += lefts.s1;
            if (bests.s1 > best || (bests.s1 == best && leaders.s1 < winner)) {
                best = bests.s1;
                winner = leaders.s1;
            }
            left += lefts.s2;
            if (bests.s2 > best || (bests.s2 == best && leaders.s2 < winner)) {
                best = bests.s2;
                winner = leaders.s2;
            }
            left += lefts.s3;
            if (bests.s3 > best || (bests.s3 == best && leaders.s3 < winner)) {
                best = bests.s3;
                winner = leaders.s3;
            }
            if (winner == INT_MAX) break;
            const float t15 = x2[winner * 4];
            const float t16 = x2[winner * 4 + 2];
            const float t17 = t15 > t16 || t16 != t16 ? t16 : t15;
            winner_low0 = t17;
            const float t18 = x2[winner * 4 + 1];
            const float t19 = x2[winner * 4 + 3];
            const float t20 = t18 > t19 || t19 != t19 ? t19 : t18;
            winner_low1 = t20;
            const float t21 = x2[winner * 4];
            const float t22 = x2[winner * 4 + 2];
            const float t23 = t21 < t22 || t22 != t22 ? t22 : t21;
            winner_high0 = t23;
            const float t24 = x2[winner * 4 + 1];
            const float t25 = x2[winner * 4 + 3];
            const float t26 = t24 < t25 || t25 != t25 ? t25 : t24;
            winner_high1 = t26;
            if (member == 0) {
                y2[picked] = winner;
            }
            ++picked;
            if (left * 2 < end - member) {
                const int old_end = end;
                end = member;
                for (int slot = member; slot < old_end; slot += 1) {
                    if (score[slot] == score[slot]) {
                        score[end] = score[slot];
                        origin[end] = origin[slot];
                        low0[end] = low0[slot];
                        low1[end] = low1[slot];
                        high0[end] = high0[slot];
                        high1[end] = high1[slot];
                        end += 1;
                    }
                }
            }
        }
        winner = -1;
        for (picked += member; picked < 4; picked += 1) {
            y2[picked] = winner;
        }
    }
}
