// Runs a plan: a fixed list of WGSL kernels over fixed buffers.

// Kernels report a bad index in buffer 0, as int32 [kind, value, limit]. Kind 0 is no error.
const ERROR_BYTES = 16;

export class Runtime {
  #device;
  #plan;
  #buffers;
  #submissions;

  static async start(plan, weights) {
    const device = await openDevice();
    device.pushErrorScope("validation");
    device.pushErrorScope("out-of-memory");
    const runtime = new Runtime(device, plan, weights, await compileKernels(device, plan.kernels));
    const failure = (await device.popErrorScope()) ?? (await device.popErrorScope());
    if (failure) {
      device.destroy();
      throw new Error(`The GPU could not take the model: ${failure.message}`);
    }
    return runtime;
  }

  constructor(device, plan, weights, pipelines) {
    this.#device = device;
    this.#plan = plan;
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const usage = STORAGE | UNIFORM | COPY_SRC | COPY_DST;
    this.#buffers = plan.buffers.map((size) => device.createBuffer({ size, usage }));
    let offset = 0;
    for (const page of plan.weights) {
      device.queue.writeBuffer(this.#buffers[page.buffer], 0, weights, offset, page.bytes);
      offset += page.bytes;
    }
    const dispatches = plan.dispatches.map(({ kernel, buffers }) => ({
      pipeline: pipelines[kernel],
      groups: plan.kernels[kernel].groups,
      bindings: device.createBindGroup({
        layout: pipelines[kernel].getBindGroupLayout(0),
        entries: buffers.map((number, binding) => ({
          binding,
          resource: { buffer: this.#buffers[number] },
        })),
      }),
    }));
    this.#submissions = plan.submissions.map((numbers) => numbers.map((n) => dispatches[n]));
  }

  // Takes the numbers of each input, and gives those of the output. Everything is queued before
  // the first await, so calls may overlap.
  async run(inputs) {
    const expected = this.#plan.inputs;
    if (inputs.length !== expected.length) {
      throw new Error(`The model takes ${expected.length} inputs, but got ${inputs.length}.`);
    }
    expected.forEach((input, number) => this.#write(input, inputs[number]));
    this.#submissions.forEach((dispatches) => this.#submit(dispatches));

    const { dtype, pages } = this.#plan.output;
    const reads = [{ buffer: 0, bytes: ERROR_BYTES }, ...pages].map((page) => this.#read(page));
    this.#device.queue.writeBuffer(this.#buffers[0], 0, new ArrayBuffer(ERROR_BYTES));
    const [errorWords, ...parts] = await Promise.all(reads);
    const [kind, value, limit] = new Int32Array(errorWords);
    if (kind !== 0) {
      throw new RangeError(
        `The model got the index ${value}, but has only ${limit} entries there.`,
      );
    }
    return new (arrayTypeOf(dtype))(await new Blob(parts).arrayBuffer());
  }

  dispose() {
    this.#device.destroy();
  }

  #write(input, given) {
    const values = checkedNumbers(input, given);
    let offset = 0;
    for (const { buffer, bytes } of input.pages) {
      this.#device.queue.writeBuffer(this.#buffers[buffer], 0, values.buffer, offset, bytes);
      offset += bytes;
    }
  }

  #submit(dispatches) {
    const encoder = this.#device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const { pipeline, bindings, groups } of dispatches) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, bindings);
      pass.dispatchWorkgroups(...groups);
    }
    pass.end();
    this.#device.queue.submit([encoder.finish()]);
  }

  async #read({ buffer, bytes }) {
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    const copy = this.#device.createBuffer({ size: bytes, usage });
    const encoder = this.#device.createCommandEncoder();
    encoder.copyBufferToBuffer(this.#buffers[buffer], 0, copy, 0, bytes);
    this.#device.queue.submit([encoder.finish()]);
    try {
      await copy.mapAsync(GPUMapMode.READ);
      return copy.getMappedRange().slice(0);
    } finally {
      copy.destroy();
    }
  }
}

// Each way to fail has another remedy, so each has its own message.
async function openDevice() {
  if (!navigator.gpu && globalThis.isSecureContext === false) {
    throw new Error(
      "Browsers keep WebGPU from pages that come over plain http://. Open this one from " +
        "https://, from localhost or as a file.",
    );
  }
  if (!navigator.gpu) {
    throw new Error(
      "This browser has no WebGPU, or has it turned off. Use a recent Chrome, Edge, Firefox or " +
        "Safari.",
    );
  }
  const remedy =
    "Turn on hardware acceleration in the browser's settings, or update the graphics driver. " +
    "The page chrome://gpu, or about:support in Firefox, tells what the browser found.";
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new Error(
      "This browser has WebGPU, but found no graphics adapter that it may use. Hardware " +
        "acceleration may be off, the driver may be on the browser's blocklist, or this may be " +
        `a virtual machine or a remote desktop without a GPU. ${remedy}`,
    );
  }
  // No limits are requested, because the plan keeps to those that every device guarantees.
  return adapter.requestDevice().catch((error) => {
    throw new Error(`The graphics adapter could not be opened (${error.message}). ${remedy}`);
  });
}

function compileKernels(device, kernels) {
  const compiling = kernels.map(({ name, source, bindings }) => {
    const entries = bindings.map((type, binding) => ({
      binding,
      visibility: GPUShaderStage.COMPUTE,
      buffer: { type },
    }));
    const bindGroupLayouts = [device.createBindGroupLayout({ entries })];
    return device.createComputePipelineAsync({
      label: name,
      layout: device.createPipelineLayout({ bindGroupLayouts }),
      compute: { module: device.createShaderModule({ code: source }), entryPoint: "main" },
    });
  });
  return Promise.all(compiling);
}

// WebGPU has no bytes, so bool and uint8 are stored as int32 too.
function arrayTypeOf(dtype) {
  return dtype === "float32" ? Float32Array : Int32Array;
}

// Arrays, typed or not and however nested, as one plain array.
export function flatNumbers(given) {
  if (ArrayBuffer.isView(given)) return Array.from(given);
  return Array.isArray(given) ? given.flatMap(flatNumbers) : [given];
}

function checkedNumbers({ shape, dtype }, given) {
  const numbers = ArrayBuffer.isView(given) ? given : flatNumbers(given);
  const size = shape.reduce((a, b) => a * b, 1);
  if (numbers.length !== size) {
    throw new Error(
      `The model takes ${size} numbers, of shape [${shape}], but got ${numbers.length}.`,
    );
  }
  const values = arrayTypeOf(dtype).from(numbers);
  const isKept = (x, at) => (dtype === "float32" ? Number.isFinite(values[at]) : x === values[at]);
  const bad = numbers.findIndex((x, at) => typeof x !== "number" || !isKept(x, at));
  if (bad >= 0) {
    throw new Error(`The model takes ${dtype} numbers, but item ${bad + 1} is ${numbers[bad]}.`);
  }
  return values;
}
