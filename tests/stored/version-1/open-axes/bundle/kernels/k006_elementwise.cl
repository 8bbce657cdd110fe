/* Layers: 'NonZero found', 'found (trim)'
 * Method: elementwise, 18 rows in vectors of 1
 */
kernel void k006_elementwise(
    global long* restrict y0, const int y0_at,
    global const int* restrict x0, const int x0_at,
    global const int* restrict w0, const int w0_at,
    global const int* restrict x1, const int x1_at,
    global const int* restrict x2, const int x2_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    y0 += y0_at;
    x0 += x0_at;
    w0 += w0_at;
    x1 += x1_at;
    x2 += x2_at;
    const int t0 = w0[item];
    const int t1 = x1[0];
    const int t2 = t1 == 0 ? 0 : t1 == -1 ? 0 : t0 % t1;
    const int t3 = t2 + 0;
    const int t4 = t1 == 0 ? 0 : t1 == -1 ? -t0 : t0 / t1;
    const int t5 = t4 > 2 ? 2 : t4;
    const int t6 = t5 * 6;
    const int t7 = t3 + t6;
    const int t8 = t7 + 18;
    const int t9 = t7 < 0;
    const int t10 = t9 ? t8 : t7;
    const int t11 = clamp(t10, 0, 17);
    const int t12 = (int)((uint)t11 / 6u);
    const int t13 = (int)((uint)t11 % 6u);
    const int t14 = (t12 > 0) && (t12 < 2);
    const int t15 = x0[t14 ? t13 : 0];
    const int t16 = x2[(t12 > 1) ? t13 : 0];
    const int t17 = 6 == 0 ? 0 : 6 == -1 ? 0 : t16 % 6;
    const int t18 = (t12 < 2) ? t15 : t17;
    const int t19 = (t12 < 1) ? x0[(t12 < 1) ? t13 : 0] : t18;
    const long t20 = (long)t19;
    y0[item] = t20;
}
