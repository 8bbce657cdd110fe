/* Layers: 'Neg negated'
 * Method: elementwise, 3 rows in vectors of 2
 */
kernel void k007_elementwise(
    global float* restrict y0, const int y0_at,
    global const float* restrict x0, const int x0_at
) {
    const int group = get_group_id(0), thread = get_local_id(0), item = get_global_id(0);
    y0 += y0_at;
    x0 += x0_at;
    const float2 t0 = *(global const float2*)(x0 + (item * 2));
    const float2 t1 = -t0;
    *(global float2*)(y0 + (item * 2)) = t1;
}
