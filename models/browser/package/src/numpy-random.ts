/** Draws what `numpy.random.default_rng(entropy)` draws, so that a run goes on with the samples Python would take. */

const WORD = 2 ** 32;
const POOL = 4;
const PCG_FACTOR = 0x2360ed051fc65da44385df649fccf645n;

export class Generator {
  #state = 0n;
  readonly #increment: bigint;
  #spare: number | undefined;

  constructor(entropy: number[]) {
    const [a = 0n, b = 0n, c = 0n, d = 0n] = seedSequence(entropy);
    this.#increment = (((c << 64n) | d) << 1n) | 1n;
    this.#state = this.#increment + ((a << 64n) | b);
    this.#advance();
  }

  permutation(count: number): number[] {
    const order = Array.from({ length: count }, (_, index) => index);
    for (let last = count - 1; last > 0; last--) {
      const mask = -1 >>> Math.clz32(last);
      let other: number;
      do other = (this.#word() & mask) >>> 0;
      while (other > last);
      [order[last], order[other]] = [order[other] as number, order[last] as number];
    }
    return order;
  }

  /** From 0 up to `end`, which is below 2³², by Lemire's method. */
  integer(end: number): number {
    for (;;) {
      const product = BigInt(this.#word()) * BigInt(end);
      if (BigInt.asUintN(32, product) >= WORD % end) return Number(product >> 32n);
    }
  }

  #advance(): void {
    this.#state = BigInt.asUintN(128, this.#state * PCG_FACTOR + this.#increment);
  }

  /** PCG64 gives two words at a time, the low one first. */
  #word(): number {
    const spare = this.#spare;
    this.#spare = undefined;
    if (spare !== undefined) return spare;
    this.#advance();
    const [folded, turn] = [BigInt.asUintN(64, this.#state ^ (this.#state >> 64n)), this.#state >> 122n];
    const output = BigInt.asUintN(64, (folded >> turn) | (folded << (64n - turn)));
    this.#spare = Number(output >> 32n);
    return Number(BigInt.asUintN(32, output));
  }
}

const fold = (word: number) => (word ^ (word >>> 16)) >>> 0;

function hasher(start: number, factor: number): (word: number) => number {
  let key = start;
  return (word) => {
    const mixed = word ^ key;
    key = Math.imul(key, factor);
    return fold(Math.imul(mixed, key));
  };
}

/** Four 64-bit numbers. */
function seedSequence(entropy: number[]): BigUint64Array {
  const words = entropy.flatMap((number) => (number < WORD ? [number] : [number % WORD, Math.floor(number / WORD)]));
  const hash = hasher(0x43b0d7e5, 0x931e8875);
  const mix = (into: number, word: number) => fold(Math.imul(0xca01f9dd, into) - Math.imul(0x4973f715, hash(word)));
  let pool = Array.from({ length: POOL }, (_, place) => hash(words[place] ?? 0));
  for (let source = 0; source < POOL; source++) {
    const word = pool[source] as number;
    pool = pool.map((into, place) => (place === source ? into : mix(into, word)));
  }
  for (const word of words.slice(POOL)) pool = pool.map((into) => mix(into, word));
  return new BigUint64Array(Uint32Array.from([...pool, ...pool], hasher(0x8b51f9dd, 0x58f38ded)).buffer);
}
