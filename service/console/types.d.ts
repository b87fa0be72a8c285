// Types that several modules share. `npm run types` generates the `Api` namespace from the OpenAPI document.

/** `[x, y]` */
type Point = number[];
/** `[left, top, right, bottom]` */
type Box = number[];
/** Image pixel `p` is drawn at `p * scale + offset`, in CSS pixels. */
type Transform = { scale: number; x: number; y: number };
/** The properties of a tree that an edit can change. */
type TreeState = { id?: number; species: string; centre: Point; size: Point };
type UndoEntry = { scope: Box[]; trees: { id: number; before: TreeState | null }[]; gap?: Api.Gap };

/** The content of an element. Arrays are flattened, and falsy values other than 0 are omitted. */
type Child = Node | string | number | boolean | null | undefined | Child[];
type Attributes = { [listener: `on${string}`]: (event: any) => unknown; [name: string]: unknown };
type ElementOf<Selector> = Selector extends `${infer Tag}.${string}`
  ? ElementOf<Tag>
  : HTMLElementTagNameMap[Selector & keyof HTMLElementTagNameMap];
/** A falsy column is omitted. */
type Column<Row> = [heading: string, renderCell: (row: Row) => Child, className?: string] | false | null | undefined;
/** `[value, text]` */
type SelectOption = string[];
type FormValues = Record<string, any>;
type Query = Record<string, unknown>;
type Task = Pick<Api.Job, "id" | "name" | "state" | "progress" | "error" | "owner" | "created_at">;
type UploadControl = { signal: AbortSignal; onProgress: (fraction: number | null) => void };

/** What the router passes to a page. `signal` aborts when the user navigates away. */
type PageContext = {
  id?: string;
  query: Record<string, string>;
  signal: AbortSignal;
  updateQuery: (change: Query) => void;
  showError: (error: Error) => void;
};
