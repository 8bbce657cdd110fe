"""What both runners know about drivers: each fault, its workaround, and the words that explain it.

The C runner has each member as a macro: Pocl.LINKER is POCL_LINKER. A message is a format with only %s, %r and %d.
"""


class Choice:
    VARIABLE = "NNCOMPILER_DEVICE"
    NO_DEVICE = "no OpenCL device was found: install your GPU vendor's OpenCL driver, or %s to use the CPU"
    NO_MATCH = "no OpenCL device matches %r: choose one of "

    # Some drivers list a device that builds nothing. It is tried on a trivial kernel, and gives way to the next.
    # Its text is here and not among the templates, because a runner needs it with no compiler and before any bundle.
    TRIAL = "kernel void trial(global float* x) { x[get_global_id(0)] += 1.0f; }"
    SKIPPED = "Skipped %s, which cannot build a trivial kernel: name it as the device to see the driver's log"

    # A driver's threads do not survive a fork, so a child that used it would hang. It is refused.
    FORKED = "this process was forked from one that had used OpenCL, which does not survive a fork: %s"


class Needs:
    # A driver that is asked for too much fails obscurely, and PTX may crash another vendor's. The bundle is refused.
    UNMET = (
        "%s cannot run this bundle, which was compiled for target %r "
        "(compile it on this machine, or with --target generic): %s"
    )
    WORK_GROUP = "it needs work-groups of %d, and the limit is %d: "
    WORK_GROUP_ADVICE = "add ,max_work_group=%d to its target, as in --target auto,max_work_group=%d"
    BUFFER = "it needs a buffer of %d bytes, and the limit is %d"
    IMAGE = "it needs an image of %d pixels over a buffer, and the limit is %d"
    PTX = "it needs PTX for an NVIDIA GPU of compute capability %d.%d or later"

    # The mark of NVIDIA's driver, which gives 256 as the limit of every kernel, and runs any size that one requires.
    PTX_EXTENSION = "cl_nv_device_attribute_query"


class Forms:
    VARIABLE = "NNCOMPILER_FORM"
    NO_MATCH, NO_CHOICE = "the bundle has no form called %r: it has ", "only one, with no name"

    # A form may ask more of a driver than it gives, or use what has never run on such hardware. The next one serves.
    SKIPPED = "Skipped the form %r on %s, and took a slower one: %s"
    WRONG = "a known product came out wrong through %s"


class Build:
    # Division and square roots are inexact unless asked for, and only a device that has exact ones may be asked.
    OPTIONS = "-w"
    ROUNDING_OPTIONS = f"{OPTIONS} -cl-fp32-correctly-rounded-divide-sqrt -D ROUNDS_CORRECTLY"

    # A binary suits only the driver that made it. So its key in the cache is the SHA-256 of these attributes of the
    # device, the options and the source, with a NUL between each two.
    CACHE_KEY = ("platform.name", "platform.version", "name", "driver_version")
    CACHE_VARIABLE, CACHE_FOLDER = "NNCOMPILER_CACHE", "nncompiler"

    # CPUs of several generations may go by one name, above all in virtual machines, and PoCL loads the binary of any
    # that its LLVM cannot tell apart. So a bundle's programs say which of these flags their CPU had.
    PREBUILT_FLAGS = "avx2 bmi2 f16c fma avx512f avx512bw avx512cd avx512dq avx512vl"

    # A program has a fixed cost, but is built by one process. So it takes kernels in order, until it would pass the
    # target's count or its share of the bytes that are due. No share depends on the machine, so neither do the keys.
    # A driver with its own cache gets no workers, and only the count applies.
    SHARES, LEAST_SHARE = 32, 8192

    # NVIDIA has no option for the PTX target sm_90a, which wgmma needs, so kernels hide such instructions in PTX
    # comments. The source is built behind the prelude, the markers are blanked, the target gains its "a", and that PTX
    # is loaded. If a step fails, the plain source serves, with older instructions.
    SM90A_PRELUDE, SM90A_MARKER, SM90_TARGET = "#define NN_SM90A\n", "//NN_SM90A", "\n.target sm_90"

    # Khronos's sub-groups need a newer language than the default, which a driver may refuse. A source that asks after
    # the extension is tried in each of these on a device that lists it, and then as OpenCL C 1.2, and does without.
    SHUFFLE_EXTENSION = "cl_khr_subgroup_shuffle"
    NEWER_LANGUAGES = ("-cl-std=CL3.0", "-cl-std=CL2.0")

    # Drivers take many CPUs with VNNI for older ones, so kernels spell it in assembly. That would trap on any other,
    # so a source with the marker is built behind the prelude for the first of these flags that the system lists.
    VNNI_MARKER, CPU_FLAGS = "NN_VNNI", "/proc/cpuinfo"
    VNNI_PRELUDES = (("avx512_vnni", "#define NN_VNNI 512\n"), ("avx_vnni", "#define NN_VNNI 256\n"))


class Mesa:
    # llvmpipe ends a work-item's loops once they have made 65,535 trips in all, and reports nothing. No rule for
    # kernels avoids that, so the device is the last choice, and is refused unless the user insists.
    SOFTWARE, SOFTWARE_VARIABLE = "llvmpipe", "NNCOMPILER_ALLOW_LLVMPIPE"
    SOFTWARE_FAULT = (
        "Mesa's llvmpipe cuts long loops short, which gives wrong results and no error: choose another device, "
        f"such as PoCL (or set {SOFTWARE_VARIABLE}=1, and check each result)"
    )

    # These releases of Rusticl give 32 as the limit of every kernel, and run any size that the device allows.
    PLATFORM, LOW_LIMIT_RELEASES = "rusticl", "22."

    # Their clFinish also ignores the commands that have been flushed, so the runners give it a marker to wait for.


class Pocl:
    PLATFORM = "Portable Computing Language"

    # It compiles every kernel two more times if it is asked for a binary, so its own cache is used instead. If it
    # cannot write there, it lists no device or fails a build with an empty log, and the runner gives the reason.
    CACHE_VARIABLE, CACHE_FOLDER = "POCL_CACHE_DIR", "pocl/kcache"
    CACHE_FAULT = f"PoCL cannot write to its cache, %r: set {CACHE_VARIABLE} to a folder that can be written"

    # It links a kernel at its first launch, and aborts the process if it cannot. The linker is looked for beforehand.
    LINKER, LINKER_VARIABLE = "ld", "NNCOMPILER_CHECK_LINKER"
    LINKER_FAULT = (
        f"PoCL needs the linker `{LINKER}`, which is not on PATH: install binutils "
        f"(if PoCL has another linker, or has every kernel in its cache, set {LINKER_VARIABLE}=0)"
    )

    # It does most of its compiling at a kernel's first launch. A chain that says this can be launched to do nothing,
    # so the Python runner gives each of several long ones a program of its own, which a worker can finish.
    IDLE_MARKER, LONG_CHAIN = "// A full counter leaves it idle.", 48 << 10

    # It compiles a kernel once for grids of fewer work-items than this, and again for larger ones. A warm-up has both.
    LARGE_GRID = 65535

    # It misnames an x86 CPU that is newer than its LLVM: as "generic", which its compiler rejects, or as a Zen without
    # AVX-512, whose kernels a DISTRO build links to a library that passes vectors another way. No option overrides the
    # name, so it is replaced in the driver's record of the device, where it follows the target triple. The record is
    # searched through /proc/self/mem, which cannot fault, and is left alone unless both strings are found.
    PATCH_VARIABLE, TRIPLE, RECORD_BYTES = "NNCOMPILER_PATCH_POCL", "x86_64-", 2048
    _AVX512 = "avx512f avx512bw avx512cd avx512dq avx512vl"
    CPU_NAMES = (  # Wrong names, part of the platform's version, CPU flags, and the new name. The first match wins.
        ("generic", "", _AVX512, "skylake-avx512"),
        ("generic", "", "avx2 bmi2 f16c fma", "haswell"),
        ("generic", "", "", "x86-64"),
        ("znver1 znver2 znver3", "DISTRO", _AVX512, "skylake-avx512"),
    )

    # It runs at about half speed unless its workers are pinned. Each is sent a native kernel, in which it pins itself
    # to one of the CPUs that it may use. The kernels meet at a barrier, so that no worker takes two. Fewer workers than
    # CPUs stay free, or all processes would crowd the first CPUs. So does a lone one, which may be the caller's thread.
    AFFINITY_VARIABLE, BARRIER_SECONDS = "POCL_AFFINITY", 1
