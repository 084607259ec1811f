#!/usr/bin/env bash
# Runs Arm's own Python, PyTorch and LLVM on an emulated Neoverse N1: emulate_arm.sh VENV PYTHON_ARGUMENTS...
set -euo pipefail
pip=$1/bin/pip home=$(realpath "$1")/arm
shift

if [ ! -d "$home/site" ]; then
    micromamba create --yes --quiet --platform linux-aarch64 --prefix "$home" --channel conda-forge python=3.11 libstdcxx
    # Arm's torch asks for another Triton than the constraints name.
    "$pip" install --quiet --no-compile --target "$home/site" --only-binary :all: --python-version 3.11 \
        --platform=manylinux{2014,_2_17,_2_18,_2_24,_2_25,_2_26,_2_27,_2_28}_aarch64 \
        $(grep -E '^(ase|e3nn|llvmlite|torch)==' constraints.txt) chardet filelock hypothesis numpy pytest rich safetensors
fi

# qemu looks for each file under this root first. torch crashes unless these ones describe an Arm CPU.
mkdir -p "$home/root/proc"
cp -ru /usr/aarch64-linux-gnu/lib "$home/root"
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
    registers=$home/root/sys/devices/system/cpu/cpu$cpu/regs/identification
    mkdir -p "$registers"
    echo 0x00000000414fd0c1 > "$registers/midr_el1"
    printf '%s\t: %s\n' processor "$cpu" Features "fp asimd atomics fphp asimdhp asimddp" "CPU implementer" 0x41 \
        "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
    echo
done > "$home/root/proc/cpuinfo"

PYTHONPATH=$home/site:src exec qemu-aarch64 -L "$home/root" -cpu neoverse-n1 "$home/bin/python3.11" "$@"
