/** Runs a template as Python's Jinja2 does, which is what models were trained on. The library does all that is not here. */
import { COMPARISONS, dict, FILTERS, METHODS, TESTS, type Arguments, type Dispatch } from './builtins';
import { Environment, Interpreter, type Boxed, type Node, type Scope } from './library';
import { box, entriesOf, isTrue, itemsOf, listOf, str } from './values';

function range(first: number, second?: number, step = 1): number[] {
  const [start, stop] = second === undefined ? [0, first] : [first, second];
  return Array.from({ length: Math.ceil((stop - start) / step) }, (_, index) => start + index * step);
}

const GLOBALS = { true: true, True: true, false: false, False: false, none: null, None: null, range };
const METHOD_NAMES = new Set(Object.values(METHODS).flatMap((methods) => Object.keys(methods)));

/** Hands the library a value that is already worked out, so that nothing is evaluated twice. */
const known = (value: Boxed): Node => ({ type: 'Known', value });
const named = (value: string): Node => ({ type: 'Identifier', value });
const own = <T>(table: Record<string, T> | undefined, name: string): T | undefined =>
  table && Object.hasOwn(table, name) ? table[name] : undefined;
const orders = (node: Node | undefined): boolean => /^[<>]=?$/.test(node?.operator?.value ?? '');

export class PythonInterpreter extends Interpreter implements Dispatch {
  private readonly globals = new Environment();

  render(program: Node, variables: Record<string, unknown>): string {
    for (const [name, value] of Object.entries({ ...variables, ...GLOBALS }))
      // The library has that one built in.
      if (name !== 'namespace') this.globals.set(name, value);
    return str(this.evaluate(program, this.globals));
  }

  override evaluate(node: Node | undefined, scope: Scope): Boxed {
    switch (node?.type) {
      case 'Known':
        return node.value as Boxed;
      // A loop of the library's unpacks only lists.
      case 'TupleLiteral':
        return super.evaluate({ ...node, type: 'ArrayLiteral' }, scope);
      case 'FilterExpression': {
        const name = String((node.filter?.callee ?? node.filter)?.value);
        return this.filter(name, this.evaluate(node.operand, scope), this.argumentsOf(node.filter, scope));
      }
      case 'TestExpression':
        return box(this.test(String(node.test?.value), this.evaluate(node.operand, scope)) !== node.negate);
      case 'CallExpression':
        return this.call(node, scope);
      case 'BinaryExpression':
        return this.operate(node, scope);
      default:
        return super.evaluate(node, scope);
    }
  }

  filter(name: string, value: Boxed, given: Arguments): Boxed {
    // compile.ts writes the tests that take an argument as these filters.
    const [test, other] = given.args;
    if (test && /^is( not)?$/.test(name)) return box(this.test(str(test), value, other) === (name === 'is'));
    const ours = own(FILTERS, name);
    if (ours) return ours(value, given, this);
    const args = [
      ...given.args.map(known),
      ...Object.entries(given.kwargs).map(([key, item]) => ({
        type: 'KeywordArgumentExpression',
        key: named(key),
        value: known(item),
      })),
    ];
    const filter = args.length > 0 ? { type: 'CallExpression', callee: named(name), args } : named(name);
    return super.evaluate({ type: 'FilterExpression', operand: known(value), filter }, this.globals);
  }

  test(name: string, value: Boxed, other?: Boxed): boolean {
    const ours = other ? own(COMPARISONS, name)?.(value, other) : own(TESTS, name)?.(value);
    const node = { type: 'TestExpression', operand: known(value), test: named(name) };
    return ours ?? isTrue(super.evaluate(node, this.globals));
  }

  private argumentsOf(call: Node | undefined, scope: Scope): Arguments {
    const given: Arguments = { args: [], kwargs: {} };
    for (const arg of call?.args ?? []) {
      const spread = (): Boxed => this.evaluate((arg as { argument?: Node }).argument, scope);
      if (arg.key) given.kwargs[String(arg.key.value)] = this.evaluate(arg.value as Node, scope);
      else if (arg.type === 'SpreadExpression') given.args.push(...itemsOf(spread()));
      else if (arg.type === 'KeywordSpreadExpression')
        Object.assign(given.kwargs, Object.fromEntries(entriesOf(spread())));
      else given.args.push(this.evaluate(arg, scope));
    }
    return given;
  }

  private call(node: Node, scope: Scope): Boxed {
    const { callee } = node;
    if (callee?.type === 'Identifier' && callee.value === 'dict') return dict(this.argumentsOf(node, scope));
    const name = callee?.computed === false ? String(callee.property?.value) : '';
    if (!callee || !METHOD_NAMES.has(name)) return super.evaluate(node, scope);
    const object = this.evaluate(callee.object, scope);
    return (
      own(METHODS[object.type], name)?.(object, this.argumentsOf(node, scope), this) ??
      super.evaluate({ ...node, callee: { ...callee, object: known(object) } }, scope)
    );
  }

  private operate(node: Node, scope: Scope): Boxed {
    const operator = node.operator?.value ?? '';
    if (operator === 'and' || operator === 'or') return super.evaluate(node, scope);
    const left = this.evaluate(node.left, scope);
    // The library reads 1 <= x <= 9 as (1 <= x) <= 9.
    if (orders(node) && orders(node.left))
      return isTrue(left) ? this.operate({ ...node, left: node.left?.right }, scope) : left;
    const right = this.evaluate(node.right, scope);
    const compare = own(COMPARISONS, operator);
    if (compare) return box(compare(left, right));
    if (operator === '~') return box(str(left) + str(right));
    const [a, b] = [left.value, right.value];
    if (operator === '*' && typeof b === 'number' && typeof a !== 'number') {
      const copies = Array.from({ length: b }, () => left);
      return typeof a === 'string' ? box(copies.map(str).join('')) : listOf(copies.flatMap(itemsOf));
    }
    // The library would write "[object Map]".
    if (operator === '+' && [typeof a, typeof b].sort().join() === 'object,string')
      throw new Error(`Cannot add ${left.type} and ${right.type}`);
    return super.evaluate({ ...node, left: known(left), right: known(right) }, scope);
  }
}
